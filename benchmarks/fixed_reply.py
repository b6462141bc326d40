"""An upstream that takes next to none of this machine's cores, as one on another machine would."""

import json
import sys

import uvicorn
from starlette.responses import Response

_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}
_USAGE = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}

if __name__ == "__main__":
    reply = Response(json.dumps({"choices": [_CHOICE], "usage": _USAGE}))
    uvicorn.run(reply, host="127.0.0.1", port=int(sys.argv[1]), lifespan="off", access_log=False)
