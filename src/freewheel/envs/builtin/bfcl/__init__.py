"""The Berkeley Function Calling Leaderboard as an environment.

Start with `env.py`. `single_turn.py` and `multi_turn.py` call BFCL's checkers, which `package.py` fetches.
"""
