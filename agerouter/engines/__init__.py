"""The speech recognition engines, their common interface and their registry.

An engine is a subpackage with a subclass of `base.Engine` and a `spec` module, which is listed in
`registry.SPEC_MODULES`. Other packages use only the modules at this level.
"""
