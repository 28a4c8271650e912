# Sets up, or upgrades, every machine of an inventory. Running it again changes nothing.
#
#   pip wheel --no-deps .
#   slcreds init farm --dhost chooser1
#   ansible-playbook -i inventory conf/playbook.yaml \
#     -e schedload_farm="$PWD/farm" -e schedload_wheel="$(ls "$PWD"/schedload-*.whl)"
#
# The inventory's groups are schedload_choosers, schedload_hosts, schedload_web and
# schedload_clients, and a machine may be in several. To upgrade, run it with the new wheel. In the
# farm's directory, keep sensors in sensors/, and name etcd's files etcd* and rweb's web.*.
# These variables are optional:
#
#   schedload_python     a Python of 3.11 or newer, with venv (default python3)
#   schedload_extras     such as dask; schedload_web adds web
#   schedload_pip_args   a list, such as [--no-index, --find-links, /mnt/wheels]
#   schedload_vouch      true has schedload_clients vouch for their users, as login machines should
#   schedload_replace    true overwrites files that were edited on a machine, keeping a copy
#   schedload_root       only write the files, below this directory, as for an image

- name: Set up the choosers, one at a time so that the others go on serving
  hosts: schedload_choosers
  serial: 1
  any_errors_fatal: true
  become: true
  gather_facts: false
  vars: &vars
    root: "{{ schedload_root | default('') }}"
    prefix: "{{ root }}/opt/schedload"
    wheel: "{{ prefix }}/{{ schedload_wheel | basename }}"
    extras: "{{ ([schedload_extras | default('')] + ['web'] * ('web' in machine_roles)) | select | join(',') }}"
    requirement: "{{ wheel + ('[' + extras + ']' if extras else '') }}"
    pip: bin/python -m pip install {{ schedload_pip_args | default([]) | map('quote') | join(' ') }}
    vouches: >-
      {{ schedload_vouch | default(false) | bool
         and 'schedload_clients' in group_names and 'schedload_hosts' not in group_names }}
    machine_roles: >-
      {{ ['chooser'] * ('schedload_choosers' in group_names)
         + ['host'] * ('schedload_hosts' in group_names)
         + ['web'] * ('schedload_web' in group_names)
         + ['client'] * (vouches | bool) or ['client'] }}
    # A machine is sent only what its roles need, so no host has the chooser's key.
    patterns: >-
      {{ ['client.*', 'ca.crt']
         + ['reporter.*', 'sensors/*'] * ('host' in machine_roles)
         + ['voucher.*'] * (vouches | bool)
         + ['web.*'] * ('web' in machine_roles)
         + ['chooser.*', 'tokens.json', 'etcd*'] * ('chooser' in machine_roles) }}
  tasks: &tasks
    - name: Check the farm's directory
      ansible.builtin.assert:
        that: schedload_farm is abs and (schedload_farm + '/client.yaml') is file
        fail_msg: schedload_farm must be the absolute path of what `slcreds init` made
        quiet: true

    - name: Check that it has a token for vouching
      ansible.builtin.assert:
        that: (schedload_farm + '/voucher.yaml') is file
        fail_msg: >-
          Run `slcreds --config {{ schedload_farm }} add vouchers --role voucher
          --output {{ schedload_farm }}/voucher.yaml`, and then this playbook, on the choosers too
        quiet: true
      when: vouches | bool

    - name: Make the directories
      ansible.builtin.file: {path: "{{ prefix }}{{ item.0 }}", state: directory, mode: "{{ item.1 }}"}
      loop: [["", "0755"], [/farm, "0700"], [/farm/sensors, "0700"]]

    - name: Copy the wheel
      ansible.builtin.copy: {src: "{{ schedload_wheel }}", dest: "{{ wheel }}", mode: "0644"}
      register: copied

    - name: See whether it is the one that is installed
      ansible.builtin.copy: &mark
        content: "{{ copied.checksum }} {{ requirement | basename }}"
        dest: "{{ prefix }}/installed-wheel"
        mode: "0644"
      check_mode: true
      register: mark

    - name: Install it
      ansible.builtin.shell: |
        set -e
        umask 022
        cd {{ prefix | quote }}
        [ -x bin/python ] || {{ schedload_python | default('python3') | quote }} -m venv .
        is_upgrade=$([ -e bin/slsetup ] && echo true || echo false)
        {{ pip }} {{ requirement | quote }}
        # pip skips a new wheel whose version is the same.
        if $is_upgrade; then {{ pip }} --force-reinstall --no-deps {{ wheel | quote }}; fi
      when: mark is changed

    - name: Note that it is installed
      ansible.builtin.copy: *mark

    - name: Put the commands on the path
      ansible.builtin.file:
        {src: "/opt/schedload/bin/{{ item }}", dest: "/usr/local/bin/{{ item }}", state: link}
      loop: [rschedule, rhosts, rloads, rtop, rweb, slchoosed, slcreds, slpolice, slreportd, slrsh, slsetup]
      when: not root

    - name: Copy the farm's files
      ansible.builtin.copy:
        src: "{{ item }}"
        dest: "{{ prefix }}/farm/{{ item | relpath(schedload_farm) }}"
        mode: "0600"
      loop: "{{ query('fileglob', *[schedload_farm] | product(patterns) | map('join', '/')) }}"
      diff: false  # They hold tokens.

    - name: Run slsetup
      ansible.builtin.command:
        argv: >-
          {{ [prefix + '/bin/slsetup', item, prefix + '/farm']
             + (['--vouch'] if item == 'client' and vouches | bool else [])
             + (['--root', root] if root else [])
             + (['--replace'] if schedload_replace | default(false) | bool else []) }}
      loop: "{{ machine_roles }}"
      register: slsetup
      changed_when: not slsetup.stdout.endswith('Nothing has changed.')

    - name: Show the edited files that it kept or replaced
      ansible.builtin.debug: {msg: "{{ item }}"}
      loop: >-
        {{ slsetup.results | map(attribute='stdout_lines', default=[]) | flatten
           | select('search', 'changed here') }}

- name: Set up the hosts, the web servers and the clients
  hosts: schedload_hosts:schedload_web:schedload_clients:!schedload_choosers
  become: true
  gather_facts: false
  vars: *vars
  tasks: *tasks
