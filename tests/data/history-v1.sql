BEGIN TRANSACTION;
CREATE TABLE events (user TEXT, hosts TEXT, time REAL NOT NULL, row TEXT NOT NULL);
INSERT INTO "events" VALUES(NULL,' a ',1.79835343973753404621e+09,'{"time":1798353439.737534,"event":"join","hostname":"a","user":null,"text":""}');
CREATE TABLE jobs (
    id TEXT NOT NULL UNIQUE, batch TEXT, user TEXT, app TEXT, hosts TEXT, status INTEGER,
    started REAL, time REAL NOT NULL, row TEXT NOT NULL
);
INSERT INTO "jobs" VALUES('ujdcb7a33f',NULL,'ci',NULL,' a ',3,1.79835344020158648496e+09,1.79835344021278643608e+09,'{"id":"ujdcb7a33f","batch":null,"user":"ci","command":"sh -c ''exit 3''","app":null,"account":"default","hostnames":["a"],"gpus":[[]],"cpus":1,"mem":0,"use":{},"waited":0,"started":1798353440.2015865,"ended":1798353440.2127864,"elapsed":0.0112,"status":3,"reason":"exited","cancelled_by":null,"cpu_time":0.007,"peak_mem":8888320,"message":null,"logs":[{"host":"a","address":null,"end":0,"path":"/tmp/farm/schedload-ujdcb7a33f.log","inode":"2155240","offset":0}]}');
INSERT INTO "jobs" VALUES('ajhz8vm8ze',NULL,'ci',NULL,' a ',143,1.7983534408424472809e+09,1.79835344109774518013e+09,'{"id":"ajhz8vm8ze","batch":null,"user":"ci","command":"sleep 600","app":null,"account":"default","hostnames":["a"],"gpus":[[]],"cpus":1,"mem":0,"use":{},"waited":0,"started":1798353440.8424473,"ended":1798353441.0977452,"elapsed":0.255298,"status":143,"reason":"cancelled","cancelled_by":"ci","cpu_time":0.007,"peak_mem":9060352,"message":null,"logs":[{"host":"a","address":null,"end":0,"path":"/tmp/farm/schedload-ajhz8vm8ze.log","inode":"2155242","offset":0}]}');
CREATE INDEX jobs_by_time ON jobs (time);
CREATE INDEX jobs_by_batch ON jobs (batch) WHERE batch IS NOT NULL;
CREATE INDEX events_by_time ON events (time);
COMMIT;
PRAGMA user_version = 1;
