"""What the browser tests share: a deployment, a reverse proxy, and actions on the page."""

from scripts.servers import Server, find_program
from stream_nb.web.server import serve_dashboard

PROXY_CREDENTIALS = "wall:secret"
_NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{
    listen 127.0.0.1:{port};
    location /tools/nb/ {{
      auth_basic dashboard;
      auth_basic_user_file users;
      if (-f {directory}/expired) {{ return 302 /login; }}
      proxy_set_header Host wall.example;
      proxy_pass {upstream_url};
    }}
  }}
}}
"""


class Deployment:
    """A stack with its Redis server, and at most one worker."""

    def __init__(self, stack, redis_server):
        self.stack = stack
        self.redis_server = redis_server
        self._worker = None
        self._message_count = 0

    def ensure_worker(self, *options):
        """Return the running worker, or start one with `options`."""
        if self._worker is None or self._worker.process.poll() is not None:
            self._worker = self.stack.start_worker(*options)
        return self._worker

    def commit_messages(self, messages):
        """Produce `messages`, and wait until the worker has no lag."""
        worker = self.ensure_worker()
        self.produce_messages(messages)
        worker.wait_until(lambda: self._read_offset() >= self._message_count, "the commit")

    def produce_messages(self, messages):
        self.stack.produce(messages)
        self._message_count += len(messages)

    def serve_dashboard(self, *allowed_hosts):
        return serve_dashboard(self.stack.build_settings(), "127.0.0.1:0", allowed_hosts)

    def _read_offset(self):
        text = self.stack.redis.hget(self.stack.get_key("offsets"), f"{self.stack.input}:0")
        return int(text.split()[0]) if text else 0


class LoginProxy(Server):
    """nginx with basic authentication, which serves `upstream_url` below a path."""

    def __init__(self, directory, upstream_url):
        super().__init__(directory, None)
        self._upstream_url = upstream_url

    def get_url(self, credentials):
        return f"http://{credentials}@127.0.0.1:{self.port}/tools/nb/"

    def expire_sessions(self):
        """Redirect every later request to a login page, as single sign-on does."""
        (self.directory / "expired").touch()

    def prepare_command(self):
        (self.directory / "users").write_text(PROXY_CREDENTIALS.replace(":", ":{PLAIN}") + "\n")
        config = _NGINX_CONFIG.format(
            port=self.port, directory=self.directory, upstream_url=self._upstream_url
        )
        (self.directory / "nginx.conf").write_text(config)
        program = find_program("nginx", "apt install nginx")
        return [program, "-p", self.directory, "-c", "nginx.conf", "-e", "stderr"]


def make_weather_examples(pair_count):
    return pair_count * [
        {"features": {"sky": "grey"}, "label": "wet"},
        {"features": {"sky": "clear"}, "label": "dry"},
    ]


def submit_features(page, features_json):
    page.fill("#try textarea", features_json)
    page.click("#try button")
