"""Run the commands in a JSON file one after another, and note how each ended. A GPU takes seconds to start."""

import json
import os
import sys
from pathlib import Path

import torch

from harness.cli import main

replay = torch.cuda.CUDAGraph.replay
replays = []
torch.cuda.CUDAGraph.replay = lambda graph: replays.append(1) or replay(graph)

for name, words in json.loads(Path(sys.argv[1]).read_text()).items():
    replays.clear()
    with open(f"{name}.txt", "w") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    status = main([*words, f"run.dir={name}", "recovery.enabled=false"])
    Path(f"{name}.json").write_text(json.dumps({"status": status, "replays": len(replays)}))
