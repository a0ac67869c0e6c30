-- Requests by day and address. In this folder: pystorm hive -f access_log.sql
CREATE TABLE access_log (request_date STRING, remote_ip STRING, method STRING, request STRING, protocol STRING,
  user STRING, status STRING, size STRING, time STRING, remote_host STRING, ts STRING, perf STRING)
ROW FORMAT SERDE 'org.apache.hadoop.hive.contrib.serde2.RegexSerDe' WITH SERDEPROPERTIES (
  "input.regex" = "\\[([^]]+)\\] (\\S+) \"(\\S+) (\\S+) ([^ \"]+)\" user=(\\S*) status=(\\S*) size=(\\S*)  time=(\\S*) host=(\\S*) timestamp=(\\S*) perf=(\\S*)",
  "output.format.string" = "%1$s %2$s \"%3$s %4$s %5$s\"") STORED AS TEXTFILE;
LOAD DATA LOCAL INPATH 'web.log' OVERWRITE INTO TABLE access_log;
CREATE TABLE dw_log_ip (dt string, remote_ip string);
ADD FILE day_ip.py;
FROM access_log L INSERT OVERWRITE TABLE dw_log_ip MAP L.request_date, L.remote_ip USING 'day_ip.py' AS dt, remote_ip
  WHERE L.request_date > '25/Jan/2010:13:11:40' and L.request_date < '25/Jan/2010:13:11:50';
select dt, remote_ip from dw_log_ip;
select dt, remote_ip, count(1) from dw_log_ip group by dt, remote_ip;
