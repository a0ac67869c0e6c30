-- A folder that Flume keeps rolling files into. In this folder: pystorm hive -f tail_table.sql
CREATE EXTERNAL TABLE IF NOT EXISTS tail_table (fieldA string, fieldB int, fieldC float)
ROW FORMAT SERDE 'org.apache.hadoop.hive.contrib.serde2.JsonSerde' LOCATION 'tail_table';
SELECT * FROM tail_table;
