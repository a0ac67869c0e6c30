-- Requests that ended with a status of 400 or more.
CREATE EXTERNAL TABLE APACHE_LOGS (
    ID INT PRIMARY KEY, REMOTE_IP VARCHAR, REQUEST_URL VARCHAR, STATUS VARCHAR, TIME_ISO VARCHAR,
    TIME_US DOUBLE)
  LOCATION 'kafka://apache-logs?bootstrap-servers=localhost:9092'

CREATE EXTERNAL TABLE APACHE_ERROR_LOGS (
    ID INT PRIMARY KEY, REMOTE_IP VARCHAR, STATUS INT, TIME_ELAPSED_MS INT)
  LOCATION 'kafka://apache-error-logs?bootstrap-servers=localhost:9092'
  TBLPROPERTIES '{"producer":{"acks":"1","key.serializer":"org.apache.storm.kafka.IntSerializer"}}'

INSERT INTO APACHE_ERROR_LOGS
  SELECT ID, REMOTE_IP, CAST(STATUS AS INT) AS CODE, (TIME_US / 1000) AS MS
  FROM APACHE_LOGS
  WHERE (CAST(STATUS AS INT) / 100) >= 4
