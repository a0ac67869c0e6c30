"""The job of kafka_filter.py in Storm SQL, exactly once. Its records have ID as their key."""

import os

from report import mark

from pystorm.sql.storm import compile_script

servers = f"bootstrap-servers={os.environ['BENCH_BROKER']}"
topology = compile_script(f"""
CREATE EXTERNAL TABLE ORDERS (ID INT PRIMARY KEY, UNIT_PRICE INT, QUANTITY INT)
  LOCATION 'kafka://{os.environ["BENCH_INPUT"]}?{servers}&follow=false'
  PARALLELISM {os.cpu_count()}
  TBLPROPERTIES '{{"consumer": {{"group.id": "{os.environ["BENCH_GROUP"]}"}}}}'
CREATE EXTERNAL TABLE LARGE_ORDERS (ID INT PRIMARY KEY, TOTAL INT)
  LOCATION 'kafka://{os.environ["BENCH_OUTPUT"]}?{servers}'
INSERT INTO LARGE_ORDERS
  SELECT ID, UNIT_PRICE * QUANTITY FROM ORDERS WHERE UNIT_PRICE * QUANTITY > 50
""")
topology.declarations["ORDERS"].template.activate = lambda: mark("start")
