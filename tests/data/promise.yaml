# What schedload promises to programs that follow its manual: no release takes an item away.
# The manual is docs/, each program's --help, and the OpenAPI description.
#
# The tests in tests/promise compare this list with the product. They fail if an item is lost, and
# if the product has one that is not here. Add new items when you document them.
#
# An entry is `subject, subject: item item`. `$name` stands for the items of a group. A subject or
# an item in (parentheses) exists, but is not promised.

groups:
  general: --config= --debug --dhost= --help --json --local --port= --version
  common: --config= --debug --dhost= --help --port= --version -h
  selecting: --allow-reserved --class= --host= --match= --mine --pool= --similar
  login:
    $selecting --account= --allow-none --app= --comment= --cpus= --favor-host= --group= --hold-time=
    --keep-idle-cpus= --load= --mem= --no-favor --platform= --priority= --rating= --size= --sticky=
    --wait=
  slot: $login --bind --gpu-mem= --gpu-model= --gpu-shared --gpus= --max-jobs= --use=
  picking: $slot --count= --distinct --hold-key= --jobs-running= --same=
  starting: --cwd= --env-all --env= --grace= --signal= --ssh= --timeout=
  planning: --after-any= --after= --detach --name= --on-end= --retries= --retry-on= --via=
  copying: --fetch= --sync
  many: --max-failures= --output-dir= --restart --resume
  connection: dhost env env_all port ssh sync_limit timeout tls_ca token token_file via web_url
  selection: allow_reserved classes host match mine pool
  part:
    $selection bind count cpus distinct favor_host gpu_mem gpu_model gpu_shared gpus hold_load
    jobs_running keep_idle_cpus max_jobs mem rating same use
  hold:
    account allow_none app comment group hold_key hold_load hold_time platform priority size sticky
    wait
  request: $part $hold
  process: cwd encoding env env_all errors fetch grace shell ssh stderr stdin stdout sync text
  job: $process capture_output check input signal timeout
  calls:
    best best_or_none cancel capacity classes close cmnd_comment counters cpus drain explain
    fetch fixed_load forget get_host gpus history hold hold_release hold_renew holds hostnames hosts
    health idle_host_names jobs loads logs ping promote ps release rerun reservations reserve
    run schedule set_const set_stored shares show status submit top undrain usage wait
  error: (cause) (fields)
  query: allow_reserved class csv host match mine pool
  picked: addresses cpu_sets gpus hostname hostnames key
  explanation:
    conditions conditions.condition conditions.removed conditions.text hostname hostnames hosts nearest notes
    (heading)
    outcome remaining runner_up runner_up.hostname runner_up.rating runner_up.terms text winner
    winner.hostname winner.rating winner.terms
  span:
    covered cpu_held cpu_total cpu_unused cpu_used from gpu_held gpu_total gpu_unused gpu_used
    grants kind licence_held licence_total licence_unused licence_used licences mem_held mem_total
    mem_unused mem_used name until wait_max wait_total
  booking: comment from hostname id kind running until user
  process_row: command comment cpu_time fixed_load mem nice pctcpu pid req_host state user
  hold_row:
    account age app command comment expires_in hostnames jobs key load owned priority slots
    slots.gpus slots.host slots.load slots.mem slots.use state user user_host user_pid waited
    (slots.born) (slots.pid)

# A flag that ends in = takes a value. A plain word is a choice of an argument.
commands:
  rhosts: $general $selecting --all --csv --fields= --sort=
  rloads: $general $selecting --csv --kill=
  rschedule: $general
  rtop: $common --class= --local --match= --mine --once --pool=
  rweb: $common --behind-proxy --http= --public --server-name= --tls-cert= --tls-key=
  slchoosed: $common --fork --insecure --listen= --nofork --replace --restore= --state-dir= --state_dir=
  slcreds:
    $common --ca= --cert= --host= --json --key= --output= --role= --shared add admin init list
    reporter revoke user voucher
  slpolice:
    $common --cpu-min= --cpu_min= --dry-run --dry_run --renice-min= --renice_min= --reserved-min=
    --reserved_min= --sendmail= --ssh=
  slreportd: $common --fake --fork --interval= --nofork --stored-filename= --stored_filename=
  slrsh: $common --fanout= --hosts= --no-prefix --noprefix --parallel --ssh= --stdin --summary
  slsetup: --dry-run --help --replace --root= --version --vouch -h chooser client host web
  slsetup ssh: --chooser= --force --help --port= --purge --remove --ssh= --version --web -h
  rschedule best: $picking $general --address
  rschedule best_or_none: $picking $general --address
  rschedule explain: $picking $general --timeout=
  rschedule hold: $picking $general --address
  rschedule hold_renew: $general --hold-time= --user=
  rschedule hold_release: $general --elapsed= --force --outcome= --user=
  rschedule run:
    $picking $general $starting $planning $many $copying --array= --compare-with= --compare=
    --fail-fast --forward= --log= --max-replicas= --quorum= -t
  rschedule shell: $slot $general $starting $copying --forward= --job= -X
  rschedule batch: $slot $general $starting $planning $many $copying --shell=
  rschedule login: $general --owner= --print --ssh= --web
  rschedule ssh_config: $login $general
  rschedule ps: $general $selecting --csv --user=
  rschedule cancel: $general --all --grace= --name= --signal= --ssh= --user=
  rschedule wait: $general --all --name=
  rschedule promote, rschedule spool, rschedule spool_take: $general
  rschedule rerun: $general --after-any= --after= --ssh=
  rschedule logs: $general --follow --ssh= --tail=
  rschedule fetch, rschedule forward: $general --ssh=
  rschedule show: $general --csv
  rschedule history:
    $general --app= --batch= --csv --events --failed --host= --limit= --search= --since= --until=
    --user=
  rschedule capacity:
    $general $selecting --account= --app= --bind --count= --cpus= --csv --distinct --gpu-mem=
    --gpu-model= --gpu-shared --gpus= --load= --mem= --same= --use= --verbose
  rschedule jobs: $general $selecting --csv --max= --min=
  rschedule hosts: $general $selecting --all --csv --fields= --sort=
  rschedule hostnames: $general $selecting --csv --format=
  rschedule idle_host_names: $general $selecting --csv
  rschedule classes: $general $selecting --csv
  rschedule top: $general $selecting --csv --sort=
  rschedule loads: $general $selecting --csv --kill=
  rschedule holds: $general $selecting --csv
  rschedule gpus: $general $selecting --csv
  rschedule counters: $general --csv
  rschedule status: $general --csv
  rschedule doctor: $general $selecting --csv --ssh=
  rschedule backup: $general
  rschedule shares: $general --csv
  rschedule health: $general --app= --csv --host= --reset
  rschedule usage: $general --by= --csv --name= --since= --step= --until=
  rschedule reserve:
    $general --class= --comment= --count= --for= --from= --host= --id= --if-free --match= --pool=
    --similar --until= --wait=
  rschedule release: $general --host= --id=
  rschedule reservations: $general $selecting --csv
  rschedule drain: $general --comment= --for= --from= --host= --until= --wait=
  rschedule undrain: $general --host=
  rschedule forget: $general --host=
  rschedule allow_class: $general --host=
  rschedule deny_class: $general --host=
  rschedule set_stored: $general --host=
  rschedule unset_stored: $general --host=
  rschedule set_const: $general --host=
  rschedule fixed_load: $general --host= --load=
  rschedule cmnd_comment: $general --comment= --host=
  rschedule sleep: $general
  rschedule completion: $general
  (rschedule ssh_pick): $login $general

# The manual shows these, and --help does not.
spellings:
  rschedule: ssh-config
  rschedule best: --no-allow-reserved --allow_reserved -ALLOW-RESERVED
  rschedule logs: -f
  rschedule batch: --no-gpu-shared
  slchoosed: --quiet --noquiet
  slreportd: --quiet --noquiet --nofake
  slpolice: --debug-user=ann

# A file, and then the path of a section in it.
configuration:
  client.yaml: $connection
  chooser.yaml:
    $connection accounts average_weight counters daily_quota etcd gpu_idle_after handshake_timeout
    history host_counters insecure job_lost_after listen login_time max_connections
    max_holds_per_user max_reservation max_timeout default_timeout
    max_waiters_per_user memory_quantum metrics owner_silence pools primary
    queue_limit
    resource_log show_commands starvation_age state_dir tls_cert tls_key tokens_file
    trust_stated_names usage user_limit user_limits
  reporter.yaml:
    $connection fake fields filesystems interval invitation memory_reserve process_interval
    sensors stored_filename vouch_only
  web.yaml: $connection behind_proxy http public server_names tls_cert tls_key
  chooser.yaml etcd: ca cert compact endpoints key lease password_file prefix user
  chooser.yaml metrics: listen port
  chooser.yaml resource_log: keep max_size path
  chooser.yaml history: max_age max_size
  chooser.yaml usage: max_age max_size
  chooser.yaml pools NAME: lend parent rating
  chooser.yaml accounts NAME: limit members weight
  chooser.yaml accounts NAME limit: cpus gpus jobs mem
  chooser.yaml user_limit: cpus gpus jobs mem
  chooser.yaml user_limits NAME: cpus gpus jobs mem
  chooser.yaml counters NAME: checkout_time free_field stale_after total
  reporter.yaml sensors NAME: command interval timeout

environment:
  read:
    SCHEDLOAD_CONFIG SCHEDLOAD_SSH SCHEDLOAD_TLS_CA SCHEDLOAD_TOKEN SLCHOOSED_HOST SLCHOOSED_PORT
    STATE_DIRECTORY XDG_CONFIG_HOME
  given to a job:
    CUDA_DEVICE_ORDER CUDA_VISIBLE_DEVICES SCHEDLOAD_COUNT SCHEDLOAD_CPUS SCHEDLOAD_CPU_SET SCHEDLOAD_GPU_MEM
    SCHEDLOAD_HOLD_KEY SCHEDLOAD_HOST SCHEDLOAD_HOST_RANK SCHEDLOAD_JOB_ID SCHEDLOAD_OUTPUT_DIR
    SCHEDLOAD_DEFAULTS SCHEDLOAD_HOSTS SCHEDLOAD_LEADER SCHEDLOAD_RANK SCHEDLOAD_TRY

# A class has its members, and an error its base classes too. A call has its parameters:
# `2:name` may also be given as the second argument, `name!` is required, and `...` is `*args`.
library:
  schedload:
    AsyncClient AsyncHold AuthError Client Error ExpressionError Hold Host NoHostError NoMatchError
    RefusedError ResourceReq UnavailableError UsageError __version__ best best_or_none
  AuthError: Error $error
  Error: $error
  ExpressionError: Error UsageError ValueError $error
  NoMatchError: Error NoHostError explanation $error
  RefusedError: Error $error
  UnavailableError: Error $error
  UsageError: Error ValueError $error
  NoHostError: Error explanation $error
  ResourceReq(): $part
  best(): $request dhost port
  best_or_none(): $request dhost port
  Client: $calls __enter__
  AsyncClient: $calls __aenter__ aclose
  Client(), AsyncClient(): 1:dhost 2:port config timeout tls_ca token
  AsyncClient.aclose():
  Client.best(), AsyncClient.best(): $request
  Client.best_or_none(), AsyncClient.best_or_none(): $request
  Client.cancel(), AsyncClient.cancel(): ... grace signal ssh
  Client.capacity(), AsyncClient.capacity(): $request
  Client.classes(), AsyncClient.classes(): $selection
  Client.close(), AsyncClient.close():
  Client.cmnd_comment(), AsyncClient.cmnd_comment(): 1:pid comment! host
  Client.counters(), AsyncClient.counters():
  Client.cpus(), AsyncClient.cpus(): $selection
  Client.drain(), AsyncClient.drain(): 1:host 2:comment 3:duration start until wait
  Client.explain(), AsyncClient.explain(): $request
  Client.fixed_load(), AsyncClient.fixed_load(): 1:pid host load
  Client.forget(), AsyncClient.forget(): 1:host!
  Client.get_host(), AsyncClient.get_host(): 1:name!
  Client.gpus(), AsyncClient.gpus(): $selection
  Client.history(), AsyncClient.history():
    app batch events failed host limit search since until user
  Client.health(), AsyncClient.health(): app host
  Client.loads(), AsyncClient.loads(): $selection
  Client.logs(), AsyncClient.logs(): 1:id! ssh tail
  Client.shares(), AsyncClient.shares():
  Client.show(), AsyncClient.show(): 1:id!
  Client.status(), AsyncClient.status():
  Client.top(), AsyncClient.top(): $selection sort
  Client.usage(), AsyncClient.usage(): by name since step until
  Client.hold(), AsyncClient.hold(): $request
  Client.hold_release(), AsyncClient.hold_release(): 1:key! 2:outcome 3:elapsed
  Client.hold_renew(), AsyncClient.hold_renew(): 1:key! 2:hold_time
  Client.holds(), AsyncClient.holds(): $selection
  Client.hostnames(), AsyncClient.hostnames(): $selection
  Client.hosts(), AsyncClient.hosts(): $selection all
  Client.idle_host_names(), AsyncClient.idle_host_names(): $selection
  Client.jobs(), AsyncClient.jobs(): $selection
  Client.ping(), AsyncClient.ping():
  Client.ps(), AsyncClient.ps(): $selection user
  Client.release(), AsyncClient.release(): 1:host id
  Client.reservations(), AsyncClient.reservations(): $selection
  Client.reserve(), AsyncClient.reserve():
    1:host 2:comment 3:duration classes count id if_free match pool start until wait
  Client.run(), AsyncClient.run(): 1:argv! (...) $request $job fail_fast name
  Client.fetch(), AsyncClient.fetch(): 1:id! ... ssh
  Client.promote(), AsyncClient.promote(): 1:id!
  Client.rerun(), AsyncClient.rerun(): 1:id! after after_any ssh
  Client.schedule(), AsyncClient.schedule(): 1:resources! $hold
  Client.set_const(), AsyncClient.set_const(): 1:host ANY_KEYWORD
  Client.set_stored(), AsyncClient.set_stored(): 1:host ANY_KEYWORD
  Client.submit(), AsyncClient.submit():
    1:argv! (...) $request $job after after_any detach fail_fast log name on_end retries retry_on via
  Client.undrain(), AsyncClient.undrain(): 1:host
  Client.wait(), AsyncClient.wait(): 1:id! 2:timeout
  Hold: __enter__ attach cpu_sets gpus hostname hostnames key lost popen release run
  AsyncHold: __aenter__ attach cpu_sets gpus hostname hostnames key lost popen release run
  Hold.attach(), AsyncHold.attach(): 1:pid! rank
  Hold.popen(), AsyncHold.popen(): 1:argv! $process bufsize rank
  Hold.release(), AsyncHold.release(): 1:outcome 2:elapsed
  Hold.run(), AsyncHold.run(): 1:argv! $job rank
  Host:
    __contains__ __getitem__ classes_match const cpus_slash dynamic eval_match exists fields get
    holds host_match stored top_processes
  Host.classes_match(): 1:classes!
  Host.eval_match(): 1:match!
  Host.exists(): 1:name!
  Host.fields():
  Host.get(): 1:name! 2:default
  Host.host_match(): allow_reserved classes match
  failure of Client.run: cmd hostname job_id output returncode stderr stdout
  result of Client.run: args check_returncode hostname job_id returncode stderr stdout
  result of Client.submit: hostname job_id
  time-out of Client.run: cmd hostname job_id output stderr stdout timeout
  pipe of AsyncHold.popen: __aiter__ close read readline write
  result of Hold.popen:
    __enter__ args communicate hostname job_id kill pid poll returncode send_signal stderr stdin
    stdout terminate wait
  result of AsyncHold.popen:
    __aenter__ args communicate hostname job_id kill pid poll returncode send_signal stderr stdin
    stdout terminate wait

dask:
  schedload.dask: Cluster
  Cluster():
    1:n_workers $request $job asynchronous farm name python scheduler_options security silence_logs
    worker_options

# The kind of each answer, and its keys. `a.b` is the key b in a, or in each entry of a.
json:
  rschedule best: OBJECT $picked
  rschedule best_or_none: OBJECT $picked
  rschedule hold: OBJECT $picked
  rschedule explain, Client.explain: OBJECT $explanation
  rschedule explain --match, Client.explain --match:
    OBJECT conditions conditions.condition conditions.removed conditions.text hostname hostnames hosts nearest
    nearest.fails nearest.fails.actual nearest.fails.condition nearest.hostname notes outcome
    remaining runner_up text winner (heading)
  POST explain -> 200: OBJECT $explanation
  POST best -> 200: OBJECT $picked
  POST best -> 400: OBJECT code field message $error (parts)
  POST best -> 422: OBJECT code explanation message $error (parts)
  POST holds -> 201: OBJECT $picked
  PATCH holds/{key} -> 200: OBJECT
  DELETE holds/{key} -> 200: OBJECT jobs released
  rschedule batch:
    OBJECT failed failures failures.command failures.host failures.line failures.name
    failures.output failures.status jobs log ok skipped unfinished
  joblog.jsonl:
    (runner) (runner.address) (runner.born) (runner.namespace) (runner.pid) (runner.uid)
    (sizes)
    ARRAY command copy elapsed event format host id line name outcome output status time version
  rschedule run --detach: OBJECT id log
  POST jobs/{id}/cancel -> 200: OBJECT cancelled
  rschedule wait: ARRAY id status
  POST reservations -> 201: ARRAY $booking
  PATCH reservations/{id} -> 200: ARRAY $booking
  DELETE reservations/{id} -> 200: OBJECT
  POST drains -> 201: ARRAY $booking
  rschedule ssh_config: TEXT
  slcreds list: ARRAY (created) (expires) (host) (name) (role) (shared) (user)
  rschedule reserve:
    ARRAY $booking running.command running.jobs running.key running.pid running.user
  rschedule drain: ARRAY $booking
  rschedule hosts, GET hosts:
    ARRAY adj_load class_sim cpus fixed_load free_cpus gpu_mem_total gpus hostname mem_free
    mem_total pool rating rating_text report_load slow total_load total_pctcpu
  rschedule hostnames, GET hostnames, Client.hostnames: ARRAY
  rschedule idle_host_names, GET idle_host_names, Client.idle_host_names: ARRAY
  rschedule jobs, GET jobs, Client.jobs: NUMBER
  rschedule capacity, GET capacity: ARRAY cpus jobs mem
  rschedule capacity --cpus, GET capacity --cpus, Client.capacity --cpus: NUMBER
  rschedule capacity --verbose, GET capacity --verbose:
    OBJECT jobs limited_by pools pools.free_cpus pools.free_gpus pools.free_mem pools.hosts
    pools.hosts_with_room pools.jobs pools.largest_free_mem pools.pool
  rschedule classes, GET classes: ARRAY classes hostname
  rschedule top, GET top, Client.top: ARRAY $process_row address hostname
  rschedule loads, GET loads, Client.loads: ARRAY $process_row address hostname
  rschedule holds, GET holds, Client.holds: ARRAY $hold_row
  rschedule reservations, GET reservations, Client.reservations:
    ARRAY $booking running.command running.jobs running.key running.pid running.user
  rschedule gpus, GET gpus, Client.gpus:
    ARRAY holds holds.jobs holds.key holds.mem holds.user hostname idle index mem_free mem_total
    mem_used model processes processes.command processes.mem processes.outside processes.pid
    processes.user reason state users util
  rschedule counters, GET counters, Client.counters:
    ARRAY held name outside per_host problem total used users waiting
  rschedule ps, GET ps, Client.ps:
    ARRAY account app batch command cpus elapsed gpus hostnames id mem place reason state use
    used_cpus used_mem user waited (needs) (program)
  rschedule history, GET history, Client.history:
    ARRAY account app batch cancelled_by command cpu_time cpus elapsed ended gpus hostnames id log
    mem message peak_mem reason signal started status use user waited (batch_size) (needs) (program)
    name spool
  rschedule show, GET show, Client.show:
    OBJECT failures id job output state summary totals totals.cpu_time totals.failed totals.jobs
    totals.ok totals.peak_mem totals.running totals.waiting tries user
  rschedule history --events, GET history --events, Client.history --events:
    ARRAY event hostname text time user
  rschedule status, GET status, Client.status:
    OBJECT chooser chooser.age chooser.clients chooser.holds chooser.hostname chooser.hosts
    chooser.problems chooser.refused chooser.refused.address chooser.refused.hostname
    chooser.refused.reason chooser.role chooser.room chooser.room.limit chooser.room.used
    chooser.store chooser.version chooser.waiters events events.text events.time hosts hosts.age hosts.down_since
    hosts.drained hosts.drained_until hosts.hostname hosts.problems hosts.reserved
    hosts.reserved_until hosts.silence hosts.state hosts.version
    chooser.problem_codes (chooser.refused.cause) hosts.problem_codes
  rschedule shares, GET shares, Client.shares: ARRAY account deserved held limit part waiting weight
  rschedule health, GET health, Client.health:
    OBJECT apps apps.app apps.failing_everywhere apps.size_deviation apps.size_mean
    apps.speed_deviation apps.speed_mean records records.allowance records.app records.failed
    records.hostname records.ok records.run_time records.running records.speed records.state
    records.streak records.turnaround records.wrong
  rschedule usage, GET usage, Client.usage: ARRAY kind name recent total
  rschedule usage --since, GET usage --since, Client.usage --since: ARRAY $span
  rschedule usage --by, GET usage --by, Client.usage --by:
    ARRAY $span largest_elapsed largest_mem typical_elapsed typical_mem
  rschedule doctor:
    OBJECT findings findings.advice findings.check findings.hosts findings.level findings.message ok
    findings.code findings.fields
  Host.holds: ARRAY $hold_row
  Host.top_processes: ARRAY $process_row

# Below /api/v1/, with the names in each one's path, query and body.
routes:
  GET hosts: $query all fields sort
  GET hostnames: $query
  GET idle_host_names: $query
  GET jobs: $query max min
  GET capacity:
    $query account app bind count cpus distinct gpu_mem gpu_model gpu_shared gpus load mem same use
    verbose
  GET classes: $query
  GET top: $query sort
  GET loads: $query
  GET holds: $query
  POST holds: $request
  GET reservations: $query
  POST reservations: classes comment count duration from host if_free match pool until wait
  GET gpus: $query
  GET counters: csv
  GET ps: $query user
  GET history: app batch csv events failed host limit search since until user
  GET show/{id}: csv id
  GET status: csv
  GET shares: csv
  GET health: app csv host
  GET usage: by csv name since step until
  POST explain: $request
  POST best: $request
  PATCH holds/{key}: hold_time key user
  DELETE holds/{key}: elapsed force key outcome user
  POST drains: comment duration from host until wait
  PATCH reservations/{id}: comment duration from id until
  DELETE reservations/{id}: id
  POST jobs/{id}/cancel, POST jobs/{id}/promote: id
