"""What a model's processes agree on: how a message is framed, and what an exit status means."""

import struct

# Each message follows its length.
HEADER = struct.Struct("<I")
# The exit status of a worker that has given up on a step.
STUCK = 70
# The exit status of a worker that has lost another rank of its model.
RANK_LOST = 71
# It has the `Room`, and is read only when a model loads, so a spare worker can be told it late.
ROOM_VARIABLE = "HEARTHGATE_ROOM"
