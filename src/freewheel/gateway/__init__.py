"""The HTTP API through which an agent with its own loop calls the policy.

Start with `request.py`: every wire protocol is turned into its `ChatRequest`, and nothing behind the gateway
knows of any other form. `openai_chat.py` and `openai_replies.py` are one such protocol, and `routes.py` has
its HTTP routes. In a run, `server.py` sends each request, by its API key, to the `channel.py` of its episode.
For `freewheel serve`, `standalone.py` sends every request to one model.
"""
