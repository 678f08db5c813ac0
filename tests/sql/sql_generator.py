"""Random schemas, queries and writes on the tables of `stores`."""

IDS = range(1, 7)
SKUS = ["kettle", "teapot", "cup", "pot", "jug", "urn"]
TENANTS = ["north", "south", "west"]
SHELVES = [1, 2, 3]

PROCEDURAL = "RETURNS {} LANGUAGE plpgsql AS $$ BEGIN {}; END $$"
# What a routine or a trigger does. Each is hard to tell from its words.
BODIES = {
    "sqlite": [
        "UPDATE item SET price = price + 1 WHERE id = 2",
        "DELETE FROM item WHERE price > 15",
        "UPDATE item SET tenant = 'west' WHERE shelf_id = 1",
    ],
    "postgres": [
        "-- by primary key\nUPDATE item SET price = price + 1 WHERE id = 2",
        "DELETE FROM item AS asset USING shelf WHERE asset.price > 15",
        "EXECUTE 'UPDATE ' || 'it' || 'em SET tenant = ''west'' WHERE shelf_id = 1'",
    ],
    "mysql": [
        "DECLARE n INT; WHILE n IS NULL DO UPDATE item SET price = 1; SET n = 1; END WHILE",
        "DELETE FROM a USING item a WHERE a.price > 15",
        "UPDATE item SET tenant = 'west' WHERE shelf_id = 1",
    ],
}


def schema(chance, vendor):
    """The statements that add views, routines and triggers, and those that drop them."""
    body = lambda: chance.choice(BODIES[vendor])  # noqa: E731
    event = chance.choice(["INSERT", "UPDATE", "DELETE"])
    made = [
        "CREATE TABLE visit (id INTEGER)",
        "CREATE VIEW dear AS SELECT * FROM item WHERE price > 5",
        "CREATE VIEW dearest AS SELECT max(price) AS price FROM dear",
    ]
    undone = ["DROP VIEW dearest", "DROP VIEW dear", "DROP TABLE visit"]
    tables = ["visit", *["shelf"] * chance.randrange(2)]
    if vendor == "postgres":
        handled = "SELECT price INTO STRICT id FROM item WHERE item.id = $1; RETURN id; "
        handled += "EXCEPTION WHEN no_data_found THEN RETURN 0"
        made += [
            f"CREATE FUNCTION tidy() {PROCEDURAL.format('int', f'{body()}; RETURN 1')}",
            f"CREATE FUNCTION act() {PROCEDURAL.format('trigger', f'{body()}; RETURN NULL')}",
            f"CREATE FUNCTION cost(id int) {PROCEDURAL.format('int', handled)} STABLE",
            "CREATE TABLE ticket (n int DEFAULT tidy())",
            "CREATE TABLE old () INHERITS (item)",
            "INSERT INTO old VALUES (50, 'vase', 'north', 7, 1)",
        ]
        later = chance.choice(["", "DEFERRABLE INITIALLY DEFERRED"])
        made += [
            f"CREATE CONSTRAINT TRIGGER act AFTER {event} ON {table} {later} "
            "FOR EACH ROW EXECUTE FUNCTION act()"
            for table in tables
        ]
        undone += ["DROP TABLE IF EXISTS ticket, old", "DROP FUNCTION tidy, act, cost CASCADE"]
        return made, undone
    made += [
        f"CREATE TRIGGER act_{table} AFTER {event} ON {table} FOR EACH ROW BEGIN {body()}; END"
        for table in tables
    ]
    if vendor == "mysql":
        made += [
            f"CREATE PROCEDURE tidy() BEGIN {body()}; END",
            "CREATE FUNCTION cost(n int) RETURNS int READS SQL DATA "
            "RETURN (SELECT price FROM item WHERE id = n)",
        ]
        undone += ["DROP PROCEDURE tidy", "DROP FUNCTION cost"]
    return made, undone


def condition(chance, depth=1):
    id, other = chance.sample(IDS, 2)
    simple = [
        f"item.id = {id}",
        f"item.id IN ({id}, {other})",
        f"{id} = item.id",
        f"item.id <> {id}",
        f"item.id = item.shelf_id + {id % 2}",
        f"price > {chance.randrange(20)}",
        f"sku = '{chance.choice(SKUS)}'",
        f"tenant = '{chance.choice(TENANTS)}'",
        "shelf_id IS NULL",
        "shelf_id IN (SELECT id FROM shelf WHERE sale > 0)",
        f"EXISTS (SELECT 1 FROM shelf s WHERE s.id = {id % 3} AND s.sale > 0)",
    ]
    if not depth or chance.random() < 0.5:
        return chance.choice(simple)
    one, two = condition(chance, depth - 1), condition(chance, depth - 1)
    return chance.choice([f"{one} AND {two}", f"({one} OR {two})", f"NOT ({one} AND {two})"])


def query(chance, vendor):
    sku, tenant = chance.choice(SKUS), chance.choice(TENANTS)
    order = chance.choice(["id", "price, id", "tenant DESC, id"])
    columns = chance.choice(["*", "id", "id, price", "price", "id, sku, tenant"])
    where, id = condition(chance), chance.choice(SHELVES)
    join = chance.choice(["JOIN", "LEFT JOIN"])
    return chance.choice(
        [
            f"SELECT * FROM item WHERE {where}",
            f"SELECT count(*), sum(price) FROM item WHERE {where}",
            f"SELECT sku, sale FROM item {join} shelf ON shelf.id = shelf_id WHERE {where}",
            f"SELECT sku, sale FROM shelf {join} item ON item.id = shelf.id AND {where}",
            f"SELECT sku, sale FROM item {join} shelf ON item.id = {id} AND shelf.id = item.id",
            f"SELECT price, sale FROM item {join} shelf ON shelf.id = item.id WHERE item.id = {id}",
            f"SELECT sale, (SELECT max(price) FROM item WHERE {where}) FROM shelf WHERE id = {id}",
            f"WITH few AS (SELECT * FROM item WHERE {where}) SELECT price FROM few WHERE id = {id}",
            f"SELECT price FROM item WHERE {where} UNION SELECT sale FROM shelf WHERE id = {id}",
            f"SELECT price FROM dear WHERE id = {id}",
            "SELECT * FROM dearest",
            f"SELECT {columns} FROM item WHERE id = {id}",
            f"SELECT {columns} FROM item WHERE sku = '{sku}'",
            f"SELECT {columns} FROM item WHERE shelf_id = {id} AND {where}",
            f"SELECT {columns} FROM item WHERE shelf_id = {id} ORDER BY {order} LIMIT 1",
            f"SELECT {columns} FROM item WHERE shelf_id = {id} ORDER BY {order} LIMIT 1 OFFSET 1",
            f"SELECT id, price AS n FROM item ORDER BY {chance.choice(['n', '2'])}, 1 LIMIT 2",
            f"SELECT {columns} FROM item WHERE tenant = '{tenant}'",
            f"SELECT count(*) FROM item WHERE shelf_id = {id}",
            f"SELECT id, count(*) OVER () FROM item WHERE shelf_id = {id} ORDER BY id LIMIT 1",
            f"SELECT DISTINCT tenant FROM item WHERE shelf_id IN ({id}, 1)",
            f"SELECT item.id, shelf.id, sale FROM item {join} shelf ON shelf.id = shelf_id "
            f"WHERE {chance.choice([where, 'sale > 0', 'shelf.id IS NULL'])}",
            f"SELECT shelf.id, item.id FROM shelf {join} item ON shelf_id = shelf.id "
            f"WHERE {chance.choice([f'shelf.id = {id}', 'item.id IS NULL'])}",
            "SELECT sku, sale FROM item JOIN shelf USING (id)",
            *[f"SELECT cost({chance.choice(IDS)})"] * 2 * (vendor != "sqlite"),
        ]
    )


def statement(chance, server):
    vendor = server.replace("mariadb", "mysql")
    id, shelf, price = chance.choice(IDS), chance.choice(SHELVES), chance.randrange(20)
    sku, tenant, where = chance.choice(SKUS), chance.choice(TENANTS), condition(chance)
    change = chance.choice(
        [
            *(f"price = {price}", f"tenant = '{tenant}'", f"sku = '{sku}'", f"id = {id}"),
            *(f"shelf_id = {shelf}", "shelf_id = NULL", "shelf_id = 1 + item.id % 2"),
            f"sku = '{sku}', tenant = '{tenant}', price = {price}, shelf_id = {shelf}",
        ]
    )
    insert = f"INTO item VALUES ({id}, '{sku}', '{tenant}', {price}, {shelf})"
    named = insert.replace("VALUES", "(id, sku, tenant, price, shelf_id) VALUES")
    key = chance.choice(["id", "sku"])
    return chance.choice(
        [
            f"INSERT {insert}",
            f"INSERT {named}",
            f"INSERT INTO item (sku, shelf_id) VALUES ('{sku}', {shelf})",
            f"UPDATE item SET {change} WHERE id = {chance.choice(IDS)}",
            f"UPDATE item SET {change} WHERE shelf_id = {shelf}",
            f"DELETE FROM item WHERE id = {id}",
            *chance.choice([[], ["INSERT INTO visit VALUES (1)", "UPDATE visit SET id = 2"]]),
            *chance.choice([[], ["DELETE FROM visit"]]),
            f"UPDATE item SET {change} WHERE {where}",
            f"UPDATE item SET {change} WHERE id = {chance.choice(IDS)}",
            f"DELETE FROM item WHERE {where} AND price > {price}",
            f"INSERT INTO shelf VALUES ({shelf}, 1)",
            f"UPDATE shelf SET sale = {price % 3} WHERE id = {shelf}",
            f"UPDATE shelf SET id = {shelf} WHERE sale = {price % 3}",
            f"DELETE FROM shelf WHERE id = {shelf} AND sale = {price % 3}",
            *{
                "sqlite": [
                    f"REPLACE {named}",
                    f"INSERT {named} ON CONFLICT ({key}) DO UPDATE SET {change}",
                    f"UPDATE OR REPLACE item SET {change} WHERE {where}",
                ],
                "postgres": [
                    f"INSERT {named} ON CONFLICT ({key}) DO UPDATE SET {change}",
                    f"WITH x AS (UPDATE item SET {change} WHERE {where} RETURNING id) TABLE x",
                    f"UPDATE item SET price = sale FROM shelf WHERE shelf.id = 1 AND {where}",
                    f"UPDATE dear SET price = {price} WHERE id = {id}",
                    f"UPDATE old SET price = {price}",
                    f"INSERT INTO item (sku) VALUES ('{sku}') RETURNING price, id",
                    "SELECT tidy()",
                    "DO $$ BEGIN PERFORM tidy(); END $$",
                    "INSERT INTO ticket DEFAULT VALUES",
                ],
                "mysql": [
                    f"REPLACE {named}",
                    f"INSERT {named} ON DUPLICATE KEY UPDATE {change}",
                    f"UPDATE shelf, item SET price = sale + {price} WHERE shelf.id = shelf_id",
                    f"UPDATE dear SET price = {price} WHERE id = {id}",
                    f"INSERT INTO item (id, sku) VALUES (0, '{sku}')",
                    f"DELETE FROM a USING item a JOIN shelf s ON a.id = s.id WHERE a.id = {id}",
                    f'UPDATE item SET tenant = "{tenant}" WHERE id = {id}',
                    "CALL tidy()",
                ],
            }[vendor],
            *[f"SET STATEMENT max_statement_time = 9 FOR UPDATE item SET {change} WHERE {where}"]
            * (server == "mariadb"),
        ]
    )


def write(chance, store):
    id, price = chance.choice(IDS), chance.randrange(20)
    row = {"id": id, "sku": chance.choice(SKUS), "tenant": chance.choice(TENANTS), "price": price}
    column = chance.choice(["sku", "tenant", "price"])
    if chance.random() < 0.7:
        return store.sql(statement(chance, store.server))
    return chance.choice(
        [
            lambda: store.save(**row),
            lambda: store.update({"tenant": chance.choice(TENANTS)}, **{column: row[column]}),
            lambda: store.upsert([row], chance.choice(["id", "sku"]), [column]),
            lambda: store.delete(store.Item, sku=row["sku"]),
            lambda: store.reprice_sales(price),
        ]
    )()
