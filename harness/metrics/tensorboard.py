"""This module writes the curve as TensorBoard events, which show as one line however many attempts wrote them."""

import re
import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import google_crc32c
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import api_pb2, plugin_data_pb2

from harness.metrics.rows import Row
from harness.runtime import console, files

if TYPE_CHECKING:
    from harness.metrics.media_index import Entry

_PREFIX = "events.out.tfevents."
_NOT_A_CURVE = "work/model_digest"  # a hash, which only seams compare
_LAYOUT = {
    "Training": {"Loss": r"(train|val|test)[^/]*/.*loss", "Rate": r"train/(.*/)?lr$"},
    "Scores": {"Validation and test": r"(val|test)[^/]*/(?!.*loss)"},
    "Speed": {
        "Samples per second": "work/samples_per_second",
        "Share of time spent waiting for data": "work/data_wait_share",
        "Checkpoint cost (ms)": "work/checkpoint",
        "Peak memory (MiB)": "work/peak_memory",
    },
}


def has_events(folder: Path) -> bool:
    """Return whether a folder holds any event file."""
    return any(folder.glob(f"{_PREFIX}*"))


class Board:
    """A board writes one attempt's event file. SummaryWriter would cost more per step than the whole harness."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """Begin a new event file, which tells TensorBoard to drop what earlier ones hold from `first_step` on."""
        folder.mkdir(exist_ok=True)
        # Files are read in the order of their names, whatever the clocks of the machines that wrote them.
        stamps = [re.match(r"\d+", path.name[len(_PREFIX) :]) for path in folder.glob(f"{_PREFIX}*")]
        stamp = max([int(time.time()), *(int(match[0]) + 1 for match in stamps if match)])
        self._file = files.Appender(folder / f"{_PREFIX}{stamp:010}.harness")
        self._write(_event(file_version="brain.Event:2"))
        # The Python loader takes a run's first marker for its birth, so even a fresh run writes one.
        self.drop_from(first_step)
        categories = [
            layout_pb2.Category(
                title=title,
                chart=[layout_pb2.Chart(title=name, multiline={"tag": [tags]}) for name, tags in charts.items()],
            )
            for title, charts in _LAYOUT.items()
        ]
        layout = layout_pb2.Layout(category=categories).SerializeToString()
        self._summary("custom_scalars__config__", "custom_scalars", text=layout)

    def drop_from(self, step: int) -> None:
        """Tell TensorBoard to drop all that has been written for this step and later ones."""
        self._write(_event(step=step, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START)))

    def rows(self, rows: Iterable[tuple[float, Row]]) -> None:
        """Write rows as scalars. Each comes paired with the wall time at which it was made."""
        events = []
        for moment, row in rows:
            event = event_pb2.Event(wall_time=moment, step=row["step"])
            add = event.summary.value.add
            for key, value in row.items():
                if "/" in key and value is not None and key != _NOT_A_CURVE:
                    add(tag=key, simple_value=value)
            events.append(event)
        self._write(*events)

    def media(self, entry: "Entry", png: bytes) -> None:
        """Show an entry of media.jsonl in the Images, Text or Histograms tab. A picture comes with its file's bytes."""
        tag = console.plain(entry.name)
        content = entry.content
        if entry.kind == "text":
            self.text(tag, [content["text"]], entry.step)
            return
        if entry.kind == "image":
            image = {"height": content["height"], "width": content["width"], "encoded_image_string": png}
            value = summary_pb2.Summary.Value(tag=tag, image=image)
        else:
            edges = content["edges"]
            histogram = {"min": edges[0], "max": edges[-1], "bucket_limit": edges[1:], "bucket": content["counts"]}
            value = summary_pb2.Summary.Value(tag=tag, histo={**histogram, "num": sum(content["counts"])})
        self._write(_event(step=entry.step, summary=summary_pb2.Summary(value=[value])))

    def text(self, tag: str, lines: Sequence[str], step: int = 0) -> None:
        """Show lines verbatim under `tag` in TensorBoard's Text tab."""
        # Indented lines are a code block, in which neither Markdown nor HTML means anything.
        block = "\n".join(f"    {line}" for line in console.plain("\n".join(lines)).split("\n"))
        self._summary(tag, "text", text=block.encode(), step=step)

    def hparams(self, values: Mapping[str, bool | int | float | str], name: str) -> None:
        """Show the run under `name` in TensorBoard's HParams tab, with these settings."""
        start = plugin_data_pb2.SessionStartInfo(group_name=console.plain(name), start_time_secs=time.time())
        for key, value in values.items():
            if isinstance(value, bool):
                start.hparams[key].bool_value = value
            elif isinstance(value, str):
                start.hparams[key].string_value = console.plain(value)
            else:
                start.hparams[key].number_value = value
        self._session("session_start_info", start)

    def close(self, succeeded: bool) -> None:
        """Tell the HParams tab whether the run has finished, and close the file."""
        status = api_pb2.STATUS_SUCCESS if succeeded else api_pb2.STATUS_UNKNOWN
        self._session("session_end_info", plugin_data_pb2.SessionEndInfo(status=status, end_time_secs=time.time()))
        self._file.close()

    def _session(self, field: str, info: Any) -> None:
        """Write the start or the end of the run for the HParams tab."""
        content = plugin_data_pb2.HParamsPluginData(**{field: info}).SerializeToString()
        self._summary(f"_hparams_/{field}", "hparams", content=content)

    def _summary(self, tag: str, plugin: str, text: bytes = b"", content: bytes = b"", step: int = 0) -> None:
        """Write one value for a TensorBoard plugin: `text` as a tensor, and `content` as its metadata."""
        value = summary_pb2.Summary.Value(tag=tag)
        value.metadata.plugin_data.plugin_name, value.metadata.plugin_data.content = plugin, content
        if text:
            value.tensor.dtype = types_pb2.DT_STRING
            value.tensor.string_val.append(text)
        else:
            value.tensor.dtype = types_pb2.DT_FLOAT
            value.tensor.float_val.append(0)
        self._write(_event(step=step, summary=summary_pb2.Summary(value=[value])))

    def _write(self, *events: Any) -> None:
        """Append events in TFRecord framing: the length and the data, each followed by its checksum."""
        records: list[bytes] = []
        for event in events:
            data = event.SerializeToString()
            length = struct.pack("<Q", len(data))
            records += length, _masked_crc(length), data, _masked_crc(data)
        self._file.write(b"".join(records))


def _event(**fields: Any) -> Any:
    return event_pb2.Event(wall_time=time.time(), **fields)


def _masked_crc(data: bytes) -> bytes:
    """Return the CRC-32C of the data, rotated and offset as the TFRecord format demands."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
