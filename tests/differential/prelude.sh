# What every job's shell begins with. `mark` and `wait_for` share their marks with those of prelude.py.
set -o pipefail

mark() { : >"$MARKS/$1"; }
wait_for() { for name; do until [ -e "$MARKS/$name" ]; do sleep 0.05; done; done; }

# Ends a launcher once the mark is there. torchrun would wait five minutes for a failed node, and not heed SIGTERM.
stop_after() {
  until [ -e "$MARKS/$1" ]; do kill -0 "$2" 2>/dev/null || return; sleep 0.05; done
  sleep 0.5; kill -KILL "$2" 2>/dev/null
}

# Waits for a launcher in the background, and writes how it ended to a file. Codes of failures differ by design.
outcome() { if wait "$2"; then echo succeeded; else echo failed; fi >"$1"; }

STATIC="--nnodes 2 --master-addr 127.0.0.1 --master-port 29500"
C10D="--nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29400 --rdzv-id job --local-addr 127.0.0.1"
PADDLE_MASTER_FLAGS="--nnodes 2 --master 127.0.0.1:8090 --nproc_per_node 1"
