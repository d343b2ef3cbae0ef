"""The curve as TensorBoard events: one line for a run, however many attempts wrote it."""

import re
import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import api_pb2, plugin_data_pb2

from harness.metrics.rows import Row
from harness.runtime import console, files

_PREFIX = "events.out.tfevents."
_LAYOUT = {
    "Training": {"Loss": r"(train|val|test)[^/]*/.*loss", "Rate": r"train/(.*/)?lr$"},
    "Scores": {"Validation and test": r"(val|test)[^/]*/(?!.*loss)"},
    "Speed": {
        "Samples per second": "work/samples_per_second",
        "Checkpoint cost (ms)": "work/checkpoint",
        "Peak memory (MiB)": "work/peak_memory",
    },
}


def has_events(folder: Path) -> bool:
    return any(folder.glob(f"{_PREFIX}*"))


class Board:
    """One attempt's event file. SummaryWriter would cost more per step than all the rest of the harness."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """Whatever earlier files hold for `first_step` and after is void."""
        folder.mkdir(exist_ok=True)
        # Files are read in the order of their names, whatever the clocks of the machines that wrote them.
        stamps = [re.match(r"\d+", path.name[len(_PREFIX) :]) for path in folder.glob(f"{_PREFIX}*")]
        stamp = max([int(time.time()), *(int(found[0]) + 1 for found in stamps if found)])
        self._file = files.Appender(folder / f"{_PREFIX}{stamp:010}.harness")
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        # The Python loader takes a run's first marker for its birth, so even a fresh run writes one.
        self._write(_event(file_version="brain.Event:2"), _event(step=first_step, session_log=start))
        categories = [
            layout_pb2.Category(
                title=title,
                chart=[layout_pb2.Chart(title=name, multiline={"tag": [tags]}) for name, tags in charts.items()],
            )
            for title, charts in _LAYOUT.items()
        ]
        layout = layout_pb2.Layout(category=categories).SerializeToString()
        self._summary("custom_scalars__config__", "custom_scalars", text=layout)

    def rows(self, rows: Iterable[tuple[float, Row]]) -> None:
        """Write rows, each with the time at which it was made."""
        events = []
        for moment, row in rows:
            event = event_pb2.Event(wall_time=moment, step=row["step"])
            add = event.summary.value.add
            for key, value in row.items():
                if "/" in key and value is not None:
                    add(tag=key, simple_value=value)
            events.append(event)
        self._write(*events)

    def text(self, tag: str, lines: Sequence[str]) -> None:
        # Indented lines are a code block, in which neither Markdown nor HTML means anything.
        block = "\n".join(f"    {line}" for line in console.plain("\n".join(lines)).split("\n"))
        self._summary(tag, "text", text=block.encode())

    def hparams(self, values: Mapping[str, bool | int | float | str], name: str) -> None:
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
        status = api_pb2.STATUS_SUCCESS if succeeded else api_pb2.STATUS_UNKNOWN
        self._session("session_end_info", plugin_data_pb2.SessionEndInfo(status=status, end_time_secs=time.time()))
        self._file.close()

    def _session(self, field: str, info: Any) -> None:
        content = plugin_data_pb2.HParamsPluginData(**{field: info}).SerializeToString()
        self._summary(f"_hparams_/{field}", "hparams", content=content)

    def _summary(self, tag: str, plugin: str, text: bytes = b"", content: bytes = b"") -> None:
        value = summary_pb2.Summary.Value(tag=tag)
        value.metadata.plugin_data.plugin_name, value.metadata.plugin_data.content = plugin, content
        if text:
            value.tensor.dtype = types_pb2.DT_STRING
            value.tensor.string_val.append(text)
        else:
            value.tensor.dtype = types_pb2.DT_FLOAT
            value.tensor.float_val.append(0)
        self._write(_event(summary=summary_pb2.Summary(value=[value])))

    def _write(self, *events: Any) -> None:
        records: list[bytes] = []
        for event in events:
            data = event.SerializeToString()
            length = struct.pack("<Q", len(data))
            records += length, _masked_crc(length), data, _masked_crc(data)
        self._file.write(b"".join(records))


def _event(**fields: Any) -> Any:
    return event_pb2.Event(wall_time=time.time(), **fields)


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
