"""A made-up corpus of ships, ports and islands, which no model can answer from memory."""

import itertools
import random
from functools import cache
from typing import Any

SHIPS = 240
PORTS = 60
ISLANDS = 20
SYLLABLES = "ba dor el fen gar hol ith jun kel lom mar nor os pel quin ras sul tor ul ven".split()
CROPS = (
    "barley rice olives figs tea cotton flax millet grapes dates lemons pepper oats hops cocoa ginger "
    "almonds maize lentils saffron"
).split()


@cache
def archipelago() -> tuple[list[dict[str, str]], list[dict[str, Any]]]:
    """The passages, and questions of two and three hops, each with the titles that lead to its answer."""
    rng = random.Random(0)
    every_name = ["".join(syllables).title() for syllables in itertools.product(SYLLABLES, repeat=3)]
    names = iter(rng.sample(every_name, SHIPS + PORTS + ISLANDS))
    crop_of = {next(names): crop for crop in CROPS[:ISLANDS]}
    island_of = {next(names): rng.choice(list(crop_of)) for _ in range(PORTS)}
    founded = dict(zip(island_of, rng.sample(range(1400, 1900), PORTS), strict=True))
    port_of = {next(names): rng.choice(list(island_of)) for _ in range(SHIPS)}
    texts = {name: f"{name} is an island. Its main crop is {crop}." for name, crop in crop_of.items()}
    for name, island in island_of.items():
        texts[name] = (
            f"{name} is a port. It was founded in {founded[name]}. It lies on the island of {island}."
        )
    for name, port in port_of.items():
        texts[name] = f"{name} is a ship of {rng.randint(2, 4)} masts. Its home port is {port}."
    questions = []
    for ship, port in port_of.items():
        island = island_of[port]
        home = f"the home port of the ship {ship}"
        questions += [
            {"question": f"On which island is {home}?", "answer": island, "hops": [ship, port]},
            {
                "question": f"In which year was {home} founded?",
                "answer": str(founded[port]),
                "hops": [ship, port],
            },
            {
                "question": f"What is the main crop of the island that has {home}?",
                "answer": crop_of[island],
                "hops": [ship, port, island],
            },
        ]
    passages = [
        {"id": f"p{number}", "title": title, "text": texts[title]} for number, title in enumerate(texts)
    ]
    return passages, questions


@cache
def guided_questions() -> list[dict[str, Any]]:
    """Questions that say what to look up, without which a small model never makes a second search."""
    questions = archipelago()[1]
    years = {row["hops"][1]: row["answer"] for row in questions[1::3]}
    one_hop = [
        {"question": f"In which year was the port {port} founded?", "answer": year, "hops": [port]}
        for port, year in years.items()
    ]
    endings = ("On which island is that port?", "In which year was that port founded?")
    rows = []
    for ship in range(SHIPS):
        row = questions[3 * ship + ship % 2]
        steps = f"Search for the ship {row['hops'][0]}, and then for its home port."
        rows.append(row | {"question": f"{steps} {endings[ship % 2]}"})
        if one_hop and ship % (SHIPS // PORTS) == 0:
            rows.append(one_hop.pop())
    return rows
