"""Online backup: copy one committed state to a new directory.

The state's files are immutable and memory-mapped, so the copy needs no lock. It is written to a sibling directory,
verified, and renamed, so the target is either absent or complete.
"""

import os
import stat
import uuid
from contextlib import suppress
lazy import shutil

from ptreedb.common.options import check_path
from ptreedb.errors import StorageError
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage.backends import DirectoryBackend
from ptreedb.storage.namespace import Namespace, filter_tables
from ptreedb.storage.sync import sync_directory


def write_backup(source: Namespace, target: str | os.PathLike[str], workers: ThreadPool) -> None:
    """Copy the latest commit of `source` to `target`, which is a new path or an empty directory."""
    state, path = source.read_state(), check_path(target).resolve()
    staging = DirectoryBackend(path.parent / f"{path.name:.40}.{uuid.uuid4().hex}.partial")
    staging.label = f"the backup {os.fspath(target)!r}"
    with staging.translate_errors("write to"):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise StorageError(
                f"The backup target {os.fspath(target)!r} already exists. Use a new path or an empty directory."
            )
        try:
            staging.create_directory()
            if template := path if path.exists() else source.backend.path:
                with suppress(FileNotFoundError):  # The backup of a private database is private.
                    staging.path.chmod(template.stat().st_mode | stat.S_IRWXU)
            for table in filter_tables(state.relations.values()):
                labels = {file: index.label for index in table.indexes for file in index.files}
                for file in table.files:
                    staging.write_file(file.file.name, [file.read_unverified(labels.get(file, table.label))])
                    file.release_pages()
            staging.publish_manifest(state.encoded_manifest)
            if errors := Namespace(staging, workers).verify_files():
                raise StorageError(
                    f"Verification of {staging.label} failed, so it was removed. {' '.join(errors)}"
                )
            staging.path.replace(path)
            sync_directory(path.parent)
        finally:
            shutil.rmtree(staging.path, ignore_errors=True)
