"""One module for each endpoint. Each has `create_http_routes`, and is listed in `server.app`."""
