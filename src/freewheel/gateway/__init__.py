"""The HTTP API through which an agent with its own loop calls the policy.

Start with `request.py`: every wire protocol is turned into its `ChatRequest`, and nothing behind the gateway
knows of any other form. `openai_chat.py` is one such protocol. `server.py` routes each HTTP request, by its
API key, to the `channel.py` of its episode.
"""
