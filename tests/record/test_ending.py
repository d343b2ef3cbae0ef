from support import python

DEAD_SENDER = """
import os, torch
from harness.record.ending import ending_of

receiving, sending = torch.multiprocessing.Pipe()
if not os.fork():
    sending.send(torch.ones(3))
    os._exit(0)
os.wait()
try:
    receiving.recv()
except OSError as error:
    print(ending_of(error).state, ending_of(ConnectionRefusedError()).state)
"""


def test_a_batch_whose_worker_has_died_is_a_crash_and_another_refused_connection_is_not():
    assert "crashed failed" in python("-c", DEAD_SENDER)
