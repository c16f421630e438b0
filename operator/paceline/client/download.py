"""Fetches a job's recording from the operator."""

import asyncio
import secrets
import time
from pathlib import Path

from paceline import kube
from paceline.api.inquiry import GRANT_HEADER, RECORDING_ROUTE, grant_for
from paceline.api.job import RECORD_ANNOTATION, TrainingJob
from paceline.client.access import Access, ClientError
from paceline.kube import ApiError

_GRANT_PATIENCE_S, _POLL_S = 15.0, 0.2


async def save(data: bytes, file: Path) -> str:
    """Returns its size, in words."""
    try:
        return f"{await asyncio.to_thread(file.write_bytes, data) / 1024:,.0f} KiB"
    except OSError as error:
        raise ClientError(f"cannot write {file}: {error.strerror}") from None


async def download_recording(access: Access, job: TrainingJob) -> bytes:
    """The operator gives it only to one who shows that they can annotate the job."""
    api, body, token = access.api, job.to_manifest(), secrets.token_urlsafe()
    route = (await access.operator()).route(f"{RECORDING_ROUTE}/{job.metadata.uid}")
    await api.annotate(kube.TRAINING_JOBS, body, RECORD_ANNOTATION, grant_for(token))
    give_up_at = time.monotonic() + _GRANT_PATIENCE_S
    try:
        while True:
            try:
                return await api.download(route, {GRANT_HEADER: token})
            except ApiError as error:
                if "no grant" not in str(error) or time.monotonic() > give_up_at:
                    why = f"the operator gave no recording: {error}. `paceline doctor` may say why"
                    raise ClientError(why) from None
            await asyncio.sleep(_POLL_S)  # its watch has yet to bring it the grant
    finally:
        await api.annotate(kube.TRAINING_JOBS, body, RECORD_ANNOTATION, None)
