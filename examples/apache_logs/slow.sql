-- Requests that took 100 ms or more.
CREATE EXTERNAL TABLE APACHE_LOGS (
    ID INT PRIMARY KEY, REMOTE_IP VARCHAR, REQUEST_URL VARCHAR, STATUS VARCHAR, TIME_ISO VARCHAR,
    TIME_US DOUBLE)
  LOCATION 'kafka://apache-logs?bootstrap-servers=localhost:9092'
  TBLPROPERTIES '{"producer":{"acks":"1","key.serializer":"org.apache.storm.kafka.IntSerializer"}}'

CREATE EXTERNAL TABLE APACHE_SLOW_LOGS (
    ID INT PRIMARY KEY, REQUEST_URL VARCHAR, TIME_RECEIVED_TIMESTAMP BIGINT, TIME_ELAPSED_MS INT)
  LOCATION 'kafka://apache-slow-logs?bootstrap-servers=localhost:9092'

CREATE FUNCTION GET_TIME AS 'org.apache.storm.sql.runtime.functions.scalar.datetime.GetTime2'

INSERT INTO APACHE_SLOW_LOGS
  SELECT ID, REQUEST_URL, GET_TIME(TIME_ISO, 'yyyy-MM-dd''T''HH:mm:ssZZ') AS T, TIME_US / 1000
  FROM APACHE_LOGS
  WHERE (TIME_US / 1000) >= 100
