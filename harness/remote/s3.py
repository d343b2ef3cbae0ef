"""This module finds an S3 bucket's endpoint, region and credentials, of which obstore reads only the variables."""

import datetime
import os
import re
from typing import Any

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_AMAZON = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com")


def options() -> dict[str, Any]:
    """Return obstore's options for S3, resolved as Amazon's own tools would. Raise ValueError if they cannot be."""
    endpoint = next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), None)
    resolved: dict[str, Any] = {"endpoint": endpoint, "region": os.environ.get("AWS_REGION")}
    needs_credentials = not (os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_SKIP_SIGNATURE"))
    if needs_credentials or not all(resolved.values()):  # botocore takes a third of a second
        import botocore.exceptions
        import botocore.session

        try:
            session = botocore.session.get_session()
            resolved["region"] = resolved["region"] or session.get_config_variable("region")
            resolved["endpoint"] = endpoint or _configured_endpoint(session, resolved["region"])
            if needs_credentials:
                resolved["credential_provider"] = _credential_provider(session)
        except botocore.exceptions.BotoCoreError as problem:
            raise ValueError(problem) from None
    return {key: value for key, value in resolved.items() if value}


def _configured_endpoint(session: Any, region: str | None) -> str | None:
    """Return the endpoint that the profile or its `[services]` section names, or None for Amazon's usual one."""
    import botocore
    import botocore.config

    unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)  # so that it looks for no credentials
    endpoint = session.create_client("s3", region_name=region, config=unsigned).meta.endpoint_url
    return None if _AMAZON.fullmatch(endpoint) else endpoint


def _credential_provider(session: Any) -> Any:
    """Return a function that gives obstore the current keys of a profile, a single sign-on or a role."""
    credentials = session.get_credentials()
    if credentials is None:
        raise ValueError("there are no credentials")

    def provide() -> dict[str, Any]:
        key, secret, token = credentials.get_frozen_credentials()[:3]
        soon = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=10)
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": soon}

    return provide


def region_of(bucket: str, endpoint: str | None) -> str | None:
    """Ask S3 where a bucket is. It tells anyone in a header, even while it refuses the request."""
    import urllib.error
    import urllib.request

    address = f"{(endpoint or 'https://s3.amazonaws.com').rstrip('/')}/{bucket}"
    try:
        with urllib.request.urlopen(urllib.request.Request(address, method="HEAD"), timeout=10) as answer:
            return answer.headers.get("x-amz-bucket-region")
    except urllib.error.HTTPError as refusal:
        return refusal.headers.get("x-amz-bucket-region")
    except OSError:
        return None
