"""The web page that shows runs. It only reads their folders.

Start at `routes.py`, which lists every query that the page makes. `run_reader.py` follows one run's files,
`server.py` serves the page, and `report.py` saves it as one file. The page's code starts at `web/main.js`.
"""
