CREATE EXTERNAL TABLE IF NOT EXISTS tail_table (fieldA string, fieldB int, fieldC double)
ROW FORMAT SERDE 'org.apache.hive.hcatalog.data.JsonSerDe'
LOCATION 'hdfs://127.0.0.1:8020/user/demo/tail_table';

SELECT fieldA, fieldB, fieldC FROM tail_table;
