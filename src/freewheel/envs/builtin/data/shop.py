"""A generated shop's tables, and questions about them whose answers are worked out without SQL."""

import csv
import random
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

from freewheel.extras import import_extra

FILES = ("orders.parquet", "products.csv", "stores.csv")
GOODS = "kettle lamp chair clock mirror basket pillow hammer ladder candle bucket blanket".split()
STYLES = "red blue green wooden steel".split()
REGIONS = "north south east west".split()
Table = list[dict[str, Any]]


@cache
def tables() -> dict[str, Table]:
    rng = random.Random(0)
    names = [f"{style} {good}" for style in STYLES for good in GOODS]
    products = [
        {"product_id": n, "name": name, "price": rng.randint(11, 400)}
        for n, name in enumerate(names, start=1)
    ]
    stores = [{"store_id": number, "region": REGIONS[number % len(REGIONS)]} for number in range(1, 13)]
    orders = [
        {
            "order_id": number,
            "product_id": rng.randint(1, len(products)),
            "store_id": rng.randint(1, len(stores)),
            "quantity": rng.randint(1, 20),
        }
        for number in range(1, 4001)
    ]
    return {"orders": orders, "products": products, "stores": stores}


def write_files(folder: Path) -> None:
    for name, rows in tables().items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    with import_extra("duckdb", "data", "The data environment").connect() as db:
        db.read_csv(str(folder / "orders.csv")).write_parquet(str(folder / "orders.parquet"))
    (folder / "orders.csv").unlink()


@cache
def questions() -> list[dict[str, str]]:
    orders, products, stores = tables().values()
    region_of = {store["store_id"]: store["region"] for store in stores}
    rows: list[tuple[str, str, int]] = []
    # A product's questions stand together, so that validation has every kind in equal shares.
    for product in random.Random(0).sample(products, len(products)):
        name = product["name"]
        its_orders = [order for order in orders if order["product_id"] == product["product_id"]]
        joined = "FROM orders JOIN products USING (product_id)"
        units: Counter[str] = Counter()
        for order in its_orders:
            units[region_of[order["store_id"]]] += order["quantity"]
        region = REGIONS[product["product_id"] % len(REGIONS)]
        rows += [
            (
                f"What is the price of the {name}?",
                f"SELECT price FROM products WHERE name = '{name}'",
                product["price"],
            ),
            (
                f"How many orders are for the {name}?",
                f"SELECT count(*) {joined} WHERE name = '{name}'",
                len(its_orders),
            ),
            (
                f"How many units of the {name} were sold?",
                f"SELECT sum(quantity) {joined} WHERE name = '{name}'",
                units.total(),
            ),
            (
                f"How much did the {name} earn in all?",
                f"SELECT sum(quantity * price) {joined} WHERE name = '{name}'",
                units.total() * product["price"],
            ),
            (
                f"How many units of the {name} were sold in the {region}?",
                f"SELECT sum(quantity) {joined} JOIN stores USING (store_id) "
                f"WHERE name = '{name}' AND region = '{region}'",
                units[region],
            ),
        ]
    return [{"question": question, "answer": str(answer), "sql": sql} for question, sql, answer in rows]
