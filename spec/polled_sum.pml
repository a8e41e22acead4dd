/* The polled all-reduce of csrc/cuda/polled_sum.h, for two ranks and a message of two words.
 *
 * In each call a rank either polls or uses the step protocol, as it does for a strided or host
 * array. A kernel's stores become visible individually in any order, and all are visible when the
 * kernel ends. Checked properties: no rank accepts a word from another call, and none deadlocks.
 *
 * Each of NO_RESTORE, NO_SEQUENCE_CHECK and ONE_BUFFER removes a safeguard, and must fail. */
#define CALL_COUNT 5
#define SENTINEL 0
#ifdef ONE_BUFFER
#define BUFFER_COUNT 1
#else
#define BUFFER_COUNT 3
#endif
#ifdef NO_SEQUENCE_CHECK
#define SEQUENCE_MATCHES true
#else
#define SEQUENCE_MATCHES (step_sequence[SLOT(_pid)] == sequence)
#endif
#define WORD(rank, index) recv_buffer[((rank) * BUFFER_COUNT + buffer_index) * 2 + (index)]
#define SLOT(rank) ((rank) * 2 + step % 2)

byte recv_buffer[2 * BUFFER_COUNT * 2]; /* Each word holds the sequence of the call that sent it. */
byte step_flag[4];
byte step_sequence[4];

inline store_words(rank, value) {
  if
  :: WORD(rank, 0) = value; WORD(rank, 1) = value
  :: WORD(rank, 1) = value; WORD(rank, 0) = value
  fi
}

inline run_step() {
  step_sequence[SLOT(peer)] = sequence;
  step_flag[SLOT(peer)] = step + 1;
  step_flag[SLOT(_pid)] == step + 1;
  assert(step_sequence[SLOT(_pid)] == sequence);
  step++
}

active [2] proctype Rank() {
  byte peer = 1 - _pid, sequence, step, buffer_index;
  for (sequence : 1 .. CALL_COUNT) {
    if
    :: true -> run_step()
    :: true ->
      store_words(peer, sequence);
      if
      :: WORD(_pid, 0) != SENTINEL && WORD(_pid, 1) != SENTINEL ->
        assert(WORD(_pid, 0) == sequence && WORD(_pid, 1) == sequence);
        store_words(_pid, SENTINEL);
        buffer_index = (buffer_index + 1) % BUFFER_COUNT
      :: step_flag[SLOT(_pid)] == step + 1 && SEQUENCE_MATCHES ->
#ifndef NO_RESTORE
        store_words(peer, SENTINEL);
#endif
        run_step()
      fi
    fi
  }
}
