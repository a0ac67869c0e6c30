"""The job of yahoo_stream.py in Storm SQL. The ads are a table, and the look-up is a join."""

import os

from report import mark

from pystorm.sql.storm import compile_script

servers = f"bootstrap-servers={os.environ['BENCH_BROKER']}"
topology = compile_script(f"""
CREATE EXTERNAL TABLE EVENTS (
  "ad_id" VARCHAR PRIMARY KEY, "event_type" VARCHAR, "event_time" TIMESTAMP,
  WATERMARK FOR "event_time" AS "event_time" - INTERVAL '0' SECOND
) LOCATION 'kafka://{os.environ["BENCH_INPUT"]}?{servers}&follow=false'
  PARALLELISM {os.cpu_count()}
CREATE EXTERNAL TABLE ADS (AD_ID VARCHAR, CAMPAIGN_ID VARCHAR)
  LOCATION 'file://{os.environ["BENCH_ADS"]}'
CREATE EXTERNAL TABLE COUNTS (CAMPAIGN VARCHAR PRIMARY KEY, "START" BIGINT, VIEWS BIGINT)
  LOCATION 'kafka://{os.environ["BENCH_OUTPUT"]}?{servers}'
CREATE VIEW SEEN AS
  SELECT CAMPAIGN_ID, "event_time" FROM EVENTS JOIN ADS ON "ad_id" = AD_ID
  WHERE "event_type" = 'view'
INSERT INTO COUNTS
  SELECT CAMPAIGN_ID, EXTRACT(EPOCH FROM window_start), COUNT(*)
  FROM TABLE(TUMBLE(TABLE SEEN, DESCRIPTOR("event_time"), INTERVAL '10' SECOND))
  GROUP BY CAMPAIGN_ID, window_start, window_end
""")
topology.declarations["EVENTS"].template.activate = lambda: mark("start")
