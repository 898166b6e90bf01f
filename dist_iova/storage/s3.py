"""The connection to an S3 server: waits out what may pass, and reports at once what will not."""

import errno
import logging
import os
import time
from collections.abc import Callable
from functools import cache
from typing import Any
from urllib.parse import parse_qsl

from dist_iova.errors import DistIovaError, InputError

log = logging.getLogger(__name__)

RETRY_SECONDS = 1, 2, 4, 8, 15, 30, 30, 30
_RETRIES_WHILE_SILENT = 2  # a server that has never answered is more likely a wrong address
_TRANSIENT_CODES = "RequestTimeout", "SlowDown", "InternalError", "OperationAborted", "IncompleteBody"
_OPTIONS = "endpoint_override", "scheme", "region"


class Connection:
    def __init__(self, client: Any) -> None:
        self._client, self._answering = client, False

    def request[T](self, action: str, call: Callable[[Any], T]) -> T:
        """Return `call(client)`. Raises FileNotFoundError if there is no such object."""
        from boto3.exceptions import Boto3Error, S3UploadFailedError
        from botocore import exceptions as boto
        from s3transfer.exceptions import S3DownloadFailedError

        failed = 0
        while True:
            try:
                answer = call(self._client)
            except (boto.ClientError, boto.BotoCoreError, Boto3Error, S3DownloadFailedError) as caught:
                error: Any = caught.__context__ if isinstance(caught, S3UploadFailedError) else caught
            else:
                self._answering = True
                return answer
            if isinstance(error, boto.ClientError):
                self._answering = True
                status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code")
                if code in ("404", "NoSuchKey"):
                    raise FileNotFoundError(errno.ENOENT, f"Cannot {action}: there is no such object")
                transient = status in (408, 429, 500, 502, 503, 504) or code in _TRANSIENT_CODES
            elif isinstance(error, boto.ConnectionError):
                transient = self._answering or failed < _RETRIES_WHILE_SILENT
            else:  # a transfer that broke off, or else the client's own settings
                broken = boto.HTTPClientError, boto.IncompleteReadError
                transient = isinstance(error, broken) or not isinstance(error, boto.BotoCoreError)
            reason = " ".join(str(error).split()).rstrip(".")
            if not transient:
                raise InputError(f"Cannot {action}: {reason}. Check the credentials, the bucket and AWS_ENDPOINT_URL.")
            if failed == len(RETRY_SECONDS):
                self._answering = False  # so that clearing up does not wait as long again
                raise DistIovaError(f"Cannot {action}, after trying for {sum(RETRY_SECONDS)} s: {reason}.")
            if not failed:
                log.warning("Cannot %s: %s. Trying again.", action, reason)
            time.sleep(RETRY_SECONDS[failed])
            failed += 1


def connect(options: str) -> Connection:
    """Return this process's connection for an address's query, such as `?endpoint_override=URL`."""
    return _connect(options, os.getpid())  # a forked child must not share its parent's sockets


@cache
def _connect(options: str, process: int) -> Connection:
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError

    given = dict(parse_qsl(options.removeprefix("?"), keep_blank_values=True))
    if unknown := sorted(given.keys() - _OPTIONS):
        raise InputError(f"An s3:// address has the option {unknown[0]!r}. Give only {', '.join(_OPTIONS)}.")
    endpoint = given.get("endpoint_override")
    if endpoint and "://" not in endpoint:
        endpoint = f"{given.get('scheme', 'https')}://{endpoint}"
    try:
        session = boto3.Session(region_name=given.get("region") or os.environ.get("AWS_REGION"))
        config = Config(
            signature_version=None if session.get_credentials() else UNSIGNED,  # a public bucket needs none
            retries={"mode": "standard"},
            connect_timeout=5,
            request_checksum_calculation="when_required",  # many S3-compatible servers refuse the optional ones
        )
        return Connection(session.client("s3", endpoint_url=endpoint, config=config))
    except (BotoCoreError, ValueError) as error:
        raise InputError(f"Cannot connect to S3: {error}. Check the credentials and AWS_ENDPOINT_URL.") from None
