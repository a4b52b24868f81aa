"""A real S3-protocol server on loopback, with dummy keys."""

import logging
import os
from contextlib import contextmanager
from unittest import mock

# Nothing may look for credentials or a proxy elsewhere, here or in a child process.
_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "dummy-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


@contextmanager
def s3_server():
    """Yield the `storage_options` of a new server. Make a bucket with `fsspec.filesystem("s3", **options).mkdir`.

    Meanwhile the environment points at it too, so even a call that forgets the options stays on loopback.
    Servers of one process share their buckets: give each test a bucket of its own.
    """
    with mock.patch.dict(os.environ, _ENVIRONMENT):
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        try:
            endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
            os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_ENDPOINT_URL_S3=endpoint)
            yield {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}
        finally:
            server.stop()
