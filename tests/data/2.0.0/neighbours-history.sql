BEGIN TRANSACTION;
CREATE TABLE events (user TEXT, hosts TEXT, time REAL NOT NULL, row TEXT NOT NULL);
INSERT INTO "events" VALUES(NULL,' vm ',1.7990609572863702774e+09,'{"time":1799060957.2863703,"event":"join","hostname":"vm","user":null,"text":""}');
CREATE TABLE jobs (
    id TEXT NOT NULL UNIQUE, batch TEXT, user TEXT, app TEXT, hosts TEXT, status INTEGER,
    started REAL, time REAL NOT NULL, row TEXT NOT NULL
);
INSERT INTO "jobs" VALUES('wgjc3dz6tk',NULL,'root',NULL,' vm ',143,1799060960.30487,1.79906096104154586794e+09,'{"id":"wgjc3dz6tk","batch":null,"user":"root","command":"./train ../nvml 45000 never","app":null,"account":"default","hostnames":["vm"],"gpus":[[3]],"cpus":1,"mem":0,"use":{},"waited":0,"program":"train","needs":"1 shared GPU of 8G","started":1799060960.30487,"ended":1799060961.0415459,"elapsed":0.736676,"status":143,"reason":"memory","cancelled_by":null,"cpu_time":0.04,"peak_mem":12304384,"message":"it used 43.9G of GPU 3 with a share of 8G, and another share no longer fitted","logs":[],"peak_gpu_mem":47177531392}');
CREATE INDEX jobs_by_time ON jobs (time);
CREATE INDEX jobs_by_batch ON jobs (batch) WHERE batch IS NOT NULL;
CREATE INDEX events_by_time ON events (time);
COMMIT;
PRAGMA user_version = 1;
