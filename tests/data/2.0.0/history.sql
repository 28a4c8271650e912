BEGIN TRANSACTION;
CREATE TABLE events (user TEXT, hosts TEXT, time REAL NOT NULL, row TEXT NOT NULL);
INSERT INTO "events" VALUES(NULL,' vm ',1.79903535385018634789e+09,'{"time":1799035353.8501863,"event":"join","hostname":"vm","user":null,"text":""}');
INSERT INTO "events" VALUES('root',' vm ',1.79903535721063327786e+09,'{"time":1799035357.2106333,"event":"book","hostname":"vm","user":"root","text":"root''s reservation j6anksg7ru from 2036-01-01T00:00:00Z until 2036-01-01T01:00:00Z","parts":["root''s reservation j6anksg7ru from ",2082758400," ","until ",2082762000,""]}');
INSERT INTO "events" VALUES('root',' vm ',1.79903535724851846699e+09,'{"time":1799035357.2485185,"event":"rebook","hostname":"vm","user":"root","text":"now root''s reservation j6anksg7ru from 2036-01-01T00:00:00Z until 2036-01-01T02:00:00Z","parts":["now ","root''s reservation j6anksg7ru from ",2082758400," ","until ",2082765600,""]}');
CREATE TABLE jobs (
    id TEXT NOT NULL UNIQUE, batch TEXT, user TEXT, app TEXT, hosts TEXT, status INTEGER,
    started REAL, time REAL NOT NULL, row TEXT NOT NULL
);
INSERT INTO "jobs" VALUES('bbdctcwack.1','bbdctcwack','root',NULL,' vm ',3,1.79903535735257148744e+09,1.79903535735539746288e+09,'{"id":"bbdctcwack.1","batch":"bbdctcwack","user":"root","command":"bad: exit 3","app":null,"account":"default","hostnames":["vm"],"gpus":[[]],"cpus":1,"mem":0,"use":{},"waited":0,"program":"jobs","needs":"class sim","batch_size":2,"started":1799035357.3525715,"ended":1799035357.3553975,"elapsed":0.002826,"status":3,"reason":"exited","cancelled_by":null,"cpu_time":0.001,"peak_mem":11726848,"message":null,"logs":[{"host":"vm","address":null,"end":null,"path":"/tmp/sample/work/jobs.out/bad.1.out","inode":"","offset":0}]}');
CREATE INDEX jobs_by_time ON jobs (time);
CREATE INDEX jobs_by_batch ON jobs (batch) WHERE batch IS NOT NULL;
CREATE INDEX events_by_time ON events (time);
COMMIT;
PRAGMA user_version = 1;
