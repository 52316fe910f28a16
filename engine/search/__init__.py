"""The one loop that runs every attack.

The scheduler (`scheduler.py`) cuts an attack's rounds into blocks (`cutting.py`, `block.py`), which go to the
devices as tables (`tasks.py`). A lane is one slot of a batch, and carries out one run on one example
(`lanes.py`). A pool is a batch of lanes, which starts and ends runs on the device (`pool.py`). A worker is
its counterpart on the host (`worker.py`). The runner (`runner.py`) gives each worker a thread, and the dealer
(`dealer.py`) gives it ranges of runs. Lanes that have a candidate wait until it is verified (`held.py`).
Outcomes go into the `SearchState` (`state.py`) and the journal (`journal.py`). A break is an adversarial
example that the verifier has accepted.
"""
