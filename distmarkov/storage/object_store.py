"""Connections to object stores with the standard credentials, and error messages that omit those credentials."""

import os
import re
from datetime import timedelta
from functools import lru_cache
from typing import Any

from obstore.store import ObjectStore, from_url

from distmarkov.errors import DistmarkovError

# Server errors, throttling, timeouts and dropped connections are retried for up to a minute.
RETRY_CONFIG: Any = {
    "max_retries": 15,
    "retry_timeout": timedelta(minutes=1),
    "backoff": {"init_backoff": timedelta(milliseconds=200), "max_backoff": timedelta(seconds=10), "base": 2},
}

_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_\w*(KEY|KEY_ID|KEY_BASE64|SECRET|TOKEN)")
_CREDENTIALS_REMEDY = "Set credentials in the environment, such as AWS_ACCESS_KEY_ID, or in a profile under ~/.aws."
# obstore has no error codes for these causes, so they are recognized in its text, only to append advice.
_REMEDIES = {
    "NoSuchBucket": "Check the bucket's name, or create it.",
    "No space left": "Free disk space and run again; earlier commits are intact.",
    "403 Forbidden": "Check the credentials, and that they may use this bucket.",
    "error sending request": "Check the endpoint (AWS_ENDPOINT_URL for S3) and the network.",
}


def require_plain_url(text: str) -> str:
    """Return `text` if it is a path or an object store URL. Reject a URL with a secret without quoting it."""
    scheme, is_url, path = text.partition("://")
    if not is_url or scheme == "file":
        return text
    if scheme not in ("s3", "gs", "az"):
        raise DistmarkovError("The URL has an unsupported scheme; expected a path, or s3://, gs:// or az://.")
    if not re.fullmatch(r"[\w.-]+", path.partition("/")[0]) or re.search(r"\?.*=", path):
        raise DistmarkovError(
            f"A URL has a user name, a password, a port or a query; expected {scheme}://bucket/path. URLs are saved "
            f"and logged, so they must hold no secret. {_CREDENTIALS_REMEDY}"
        )
    return text


@lru_cache(maxsize=16)
def open_bucket(url: str) -> ObjectStore:
    """Open the obstore store at `url`. Each process loads its credentials, so they are never sent or saved."""
    return from_url(url, retry_config=RETRY_CONFIG, **(_load_s3_options() if url.startswith("s3://") else {}))


def _load_s3_options() -> dict[str, Any]:
    """Load the endpoint, region and credentials as the AWS CLI does. obstore does not read profiles."""
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from obstore.auth.boto3 import Boto3CredentialProvider

    options: dict[str, Any] = {}
    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() != "true":
            if session.get_credentials() is None:
                raise DistmarkovError(
                    f"No credentials for S3 were found. {_CREDENTIALS_REMEDY} For a public bucket, set "
                    "AWS_SKIP_SIGNATURE=true."
                )
            # botocore renews a temporary key at least ten minutes before it expires.
            options["credential_provider"] = provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
            provider()  # reports an expired login now instead of during a request
        # The placeholder keys are never used. They stop these clients from searching for credentials.
        endpoint, default_endpoint = (
            session.client(
                "s3", aws_access_key_id="-", aws_secret_access_key="-", config=Config(**config)
            ).meta.endpoint_url
            for config in ({}, {"ignore_configured_endpoint_urls": True})
        )
    except (BotoCoreError, ClientError, ValueError) as error:
        raise DistmarkovError(f"The AWS configuration cannot be used: {describe_failure(error)}") from None
    if endpoint != default_endpoint:
        options |= {"endpoint": endpoint, "client_options": {"allow_http": endpoint.startswith("http://")}}
    return options | ({"region": session.region_name} if session.region_name else {})


def describe_failure(error: Exception) -> str:
    """Describe a file system or service `error` and its usual remedy, with all credentials removed."""
    text = str(error).split("\n\nDebug source")[0]
    # S3's response to an invalid signature quotes the key ID and the session token, so only its code is used.
    request, *response = re.split(r"<\?xml|<Error>", text, maxsplit=1)
    text = request + "".join(re.findall(r"<Code>(\w+)</Code>", "".join(response)))
    text = re.sub(r"(?<=://)[^/\s]*@|\?\S*=\S*", "", text)
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_VARIABLE.fullmatch(name):
            text = text.replace(value, "***")
    return " ".join([f"{text.rstrip('. ')}.", *(remedy for pattern, remedy in _REMEDIES.items() if pattern in text)])
