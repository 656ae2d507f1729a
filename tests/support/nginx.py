"""The real nginx, in front of a gateway."""

import subprocess
from contextlib import contextmanager

from tests.support.processes import ROOT, wait_until
from tests.support.tools import tool
from triptych.rpc.addresses import free_port

DEFAULTS = "location /triptych/ { proxy_pass http://127.0.0.1:8000/; }"
DOCUMENTED = (ROOT / "deploy/nginx.conf").read_text()
CONFIG = """daemon off; master_process off; pid {folder}/pid; events {{}}
http {{
    access_log off; client_body_temp_path {folder}; proxy_temp_path {folder};
    server {{ listen 127.0.0.1:{port}; {settings}
{location} }}
}}"""


@contextmanager
def nginx(folder, gateway_url, location=DEFAULTS, settings=""):
    """Yields the gateway's URL through it."""
    port, config = free_port("127.0.0.1"), folder / "nginx.conf"
    location = location.replace("http://127.0.0.1:8000", gateway_url)
    config.write_text(CONFIG.format(folder=folder, port=port, location=location, settings=settings))
    with subprocess.Popen([tool("nginx"), "-e", "stderr", "-c", config]) as process:
        try:
            wait_until((folder / "pid").exists)
            yield f"http://127.0.0.1:{port}/triptych"
        finally:
            process.terminate()
