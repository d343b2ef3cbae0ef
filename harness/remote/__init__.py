"""This package copies runs to object stores and experiment trackers, and reads them back.

The clients of both do not survive a fork, so only the worker process (`worker.py`) imports them.

| Module | Job |
| --- | --- |
| `uploads`, `mirrored`, `locate` | What the rest of the harness calls. They start workers. |
| `store`, `s3` | Requests to an object store |
| `records`, `mirror`, `mirror_writer` | A mirror's format, its readers, and its one writer |
| `lineage`, `logs` | Which of two copies is ahead, and which version of a log is the good one |
| `fetch`, `catch_up` | From the mirror to a folder |
| `takeover`, `mirror_upload`, `log_upload` | The claim, and from the folder to the mirror |
| `shard_transfer` | A rank's own shards, in both directions, where the ranks share no file system |
"""
