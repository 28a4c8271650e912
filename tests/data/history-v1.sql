BEGIN TRANSACTION;
CREATE TABLE events (user TEXT, hosts TEXT, time REAL NOT NULL, row TEXT NOT NULL);
INSERT INTO "events" VALUES(NULL,' a ',1.79835160965422725682e+09,'{"time":1798351609.6542273,"event":"join","hostname":"a","user":null,"text":""}');
CREATE TABLE jobs (
    id TEXT NOT NULL UNIQUE, batch TEXT, user TEXT, app TEXT, hosts TEXT, status INTEGER,
    started REAL, time REAL NOT NULL, row TEXT NOT NULL
);
INSERT INTO "jobs" VALUES('e3ctjsqj7m',NULL,'ci',NULL,' a ',3,1.79835161075339269639e+09,1.79835161076304864882e+09,'{"id":"e3ctjsqj7m","batch":null,"user":"ci","command":"sh -c ''exit 3''","app":null,"account":"default","hostnames":["a"],"gpus":[[]],"cpus":1,"mem":0,"use":{},"waited":0,"started":1798351610.7533927,"ended":1798351610.7630486,"elapsed":0.009656,"status":3,"reason":"exited","cancelled_by":null,"cpu_time":0.008,"peak_mem":10485760,"message":null,"logs":[{"host":"a","address":null,"path":"/tmp/farm/schedload-e3ctjsqj7m.log","inode":"2188258","offset":0}]}');
INSERT INTO "jobs" VALUES('rrge5yx9hb',NULL,'ci',NULL,' a ',143,1.79835161213674163817e+09,1.79835161285537958146e+09,'{"id":"rrge5yx9hb","batch":null,"user":"ci","command":"sleep 600","app":null,"account":"default","hostnames":["a"],"gpus":[[]],"cpus":1,"mem":0,"use":{},"waited":0,"started":1798351612.1367416,"ended":1798351612.8553796,"elapsed":0.718638,"status":143,"reason":"cancelled","cancelled_by":"ci","cpu_time":0.007,"peak_mem":9940992,"message":null,"logs":[{"host":"a","address":null,"path":"/tmp/farm/schedload-rrge5yx9hb.log","inode":"2188271","offset":0}]}');
CREATE INDEX jobs_by_time ON jobs (time);
CREATE INDEX jobs_by_batch ON jobs (batch) WHERE batch IS NOT NULL;
CREATE INDEX events_by_time ON events (time);
COMMIT;
PRAGMA user_version = 1;
