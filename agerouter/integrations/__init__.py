"""Routing inside the user's own speech recognition library, which is called the host.

To add a host library, subclass `base.HostBackend` in a new file, and list the class in
`registry.HOST_BACKENDS`.
"""
