/*
 * One direction of one channel, under failover (csrc/fabric/failover/recovery.h).
 *
 * A sender transfers CHUNKS chunks through SLOTS slots over two rails. A write is a payload, then
 * a flag. The network may delay either arbitrarily, break a link permanently, or lose ACKs. The
 * sender may fence any link at any time, even a healthy one, and also during another recovery.
 * Control messages may be lost, duplicated or delayed.
 *
 * Checked: every chunk is consumed with the correct payload, and there is no deadlock.
 *   -DNO_FENCE    the receiver responds without closing its end; the check must fail.
 *   -DRESEND_ALL  the sender ignores the fence response; the check must fail.
 */
#define CHUNKS 3
#define SLOTS 2
#define LINKS 3      /* Links 0 and 1 are the rails. Link 2 is a reconnected rail. */
#define FAILURES 2

#define BIT(chunk) (1 << (chunk))

mtype = { PAYLOAD, FLAG };
mtype = { UNUSED, UP, FENCING, DOWN };

chan network[LINKS] = [2 * CHUNKS] of { mtype, byte, byte };  /* part, chunk, content */
bool broken[LINKS];
byte failure_count;

/* The sender. */
mtype state[LINKS];
byte in_flight[LINKS];  /* Bit masks of chunks. */
byte pending;
byte staging[SLOTS];
byte staged_count;

/* The receiver. */
bool closed[LINKS];
byte delivered[LINKS];  /* The chunks that it can acknowledge. */
byte slot[SLOTS];
byte flag[SLOTS];
byte consumed_count;

/* The control path. A fence request is never lost, since the sender retries it. */
bool response_sent[LINKS];
byte fence_response[LINKS];

inline post_write(link, chunk) {
  pending = pending & ~BIT(chunk);
  in_flight[link] = in_flight[link] | BIT(chunk);
  network[link] ! PAYLOAD, chunk, staging[chunk % SLOTS];
  network[link] ! FLAG, chunk, 0
}

#define DELIVERED_BIT(chunk) ((flag[(chunk) % SLOTS] > (chunk)) << (chunk))
#define CAN_POST(chunk) (state[link_id] == UP && (pending & BIT(chunk)))

active [LINKS] proctype link() {
  byte link_id = _pid;
  mtype part;
  byte chunk, content;

  if
  :: link_id < 2 -> state[link_id] = UP
  :: else -> end_unused: atomic { state[0] == DOWN || state[1] == DOWN -> state[link_id] = UP }
  fi;
end:
  do
  :: d_step { CAN_POST(0) -> post_write(link_id, 0) }
  :: d_step { CAN_POST(1) -> post_write(link_id, 1) }
  :: d_step { CAN_POST(2) -> post_write(link_id, 2) }
  /* A write is delivered, possibly after the sender has abandoned the link. */
  :: d_step {
       !broken[link_id] && !closed[link_id] && nempty(network[link_id]) ->
       network[link_id] ? part, chunk, content;
       if
       :: part == PAYLOAD -> slot[chunk % SLOTS] = content
       :: else ->
          flag[chunk % SLOTS] = chunk + 1;
          delivered[link_id] = delivered[link_id] | BIT(chunk)
       fi;
       part = 0; chunk = 0; content = 0
     }
  /* An acknowledgement arrives. Nothing depends on this step, so any may be lost. */
  :: d_step {
       state[link_id] == UP && !broken[link_id] && (in_flight[link_id] & delivered[link_id]) ->
       in_flight[link_id] = in_flight[link_id] & ~delivered[link_id]
     }
  :: d_step {
       state[link_id] == UP && !broken[link_id] && failure_count < FAILURES ->
       failure_count++; broken[link_id] = true
     }
  :: d_step { state[link_id] == UP && broken[link_id] -> state[link_id] = FENCING }
  :: d_step {
       state[link_id] == UP && !broken[link_id] && failure_count < FAILURES ->
       failure_count++; state[link_id] = FENCING
     }
  /* The receiver closes its end, and then reports the delivered chunks. */
  :: d_step {
       state[link_id] == FENCING && !response_sent[link_id] ->
#ifndef NO_FENCE
       closed[link_id] = true;
#endif
       fence_response[link_id] = DELIVERED_BIT(0) | DELIVERED_BIT(1) | DELIVERED_BIT(2);
       response_sent[link_id] = true
     }
  /* The fence response arrives after an arbitrary delay. */
  :: d_step {
       state[link_id] == FENCING && response_sent[link_id] ->
#ifdef RESEND_ALL
       fence_response[link_id] = 0;
#endif
       pending = pending | (in_flight[link_id] & ~fence_response[link_id]);
       in_flight[link_id] = 0;
       fence_response[link_id] = 0;
       state[link_id] = DOWN
     }
  od
}

/* The staging buffer and the slot are both reused as soon as flow control allows. */
active proctype sender() {
  do
  :: d_step {
       staged_count < CHUNKS && staged_count < consumed_count + SLOTS ->
       staging[staged_count % SLOTS] = staged_count + 1;
       pending = pending | BIT(staged_count);
       staged_count++
     }
  :: staged_count == CHUNKS -> break
  od
}

active proctype receiver() {
  do
  :: d_step {
       consumed_count < CHUNKS && flag[consumed_count % SLOTS] == consumed_count + 1 ->
       assert(slot[consumed_count % SLOTS] == consumed_count + 1);
       consumed_count++
     }
  :: consumed_count == CHUNKS -> break
  od
}
