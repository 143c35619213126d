"""With this folder on PYTHONPATH, a broker keeps no metrics: the peer for what they cost.

Four additions to plain integers for each batch are inline, and stay.
"""

from broker.front.tally import Tally
from workers.api.board import Board
from workers.api.reports import Histogram
from workers.reporter import Reporter


def _nothing(*_: object) -> None:
    pass


async def _never(*_: object) -> None:
    pass


for owner, name, stand_in in (
    (Histogram, "observe", _nothing),
    (Tally, "count_errors", _nothing),
    (Board, "post", _nothing),
    (Reporter, "_report", _never),
):
    getattr(owner, name)
    setattr(owner, name, stand_in)
