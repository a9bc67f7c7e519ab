"""The HTTP API, and the dashboard: its JSON reports and the static page that displays them."""

DEFAULT_LISTEN_ADDRESS = "127.0.0.1:8464"
DEFAULT_API_ADDRESS = "127.0.0.1:8465"
