// What the kernels share: XLA's calling convention, its threads, and the choice of instructions.
// Only C headers are included, since XLA's C++ ones take several seconds to compile.

#include <sched.h>
#include <stdint.h>
#include <stdlib.h>

#include "xla/ffi/api/c_api.h"

inline int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How many floats a vector register holds.
template <int N>
struct Lanes {};

// `flatten` compiles a copy of the whole task for each set of instructions.
#if defined(__x86_64__)
template <typename Task>
__attribute__((flatten, target("avx512f,avx512bw,avx512dq,avx512vl,fma"))) void WithAvx512(Task& task, int64_t i) {
  task(Lanes<16>(), i);
}

template <typename Task>
__attribute__((flatten, target("avx2,fma"))) void WithAvx2(Task& task, int64_t i) {
  task(Lanes<8>(), i);
}
#endif

// Clang's `flatten` reaches only one call deep, so all that a task calls stands between these.
#if defined(__clang__)
#define BEGIN_INLINED _Pragma("clang attribute push(__attribute__((always_inline)), apply_to = function)")
#define END_INLINED _Pragma("clang attribute pop")
#else
#define BEGIN_INLINED
#define END_INLINED
#endif

#ifndef MOST_LANES  // lowered to test the narrower forms
#define MOST_LANES 16
#endif

template <typename Task>
void WithBestInstructions(Task& task, int64_t i) {
#if defined(__x86_64__)
  if (MOST_LANES >= 16 && __builtin_cpu_supports("avx512bw")) return WithAvx512(task, i);
  if (MOST_LANES >= 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return WithAvx2(task, i);
#endif
  task(Lanes<4>(), i);
}

struct Call {
  XLA_FFI_CallFrame* frame;

  const XLA_FFI_Buffer& arg(int i) const { return *static_cast<XLA_FFI_Buffer*>(frame->args.args[i]); }
  const XLA_FFI_Buffer& result(int i) const { return *static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i]); }

  // XLA first calls a kernel only to ask which version of the convention it follows.
  bool AnswersQuestion() const {
    auto* question = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
    if (!question || question->extension_base.type != XLA_FFI_Extension_Metadata) return false;
    question->metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    question->metadata->traits = 0;
    return true;
  }

  int64_t Threads() const {
    int64_t count = 1;
    XLA_FFI_ThreadPool_NumThreads_Args args = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr, frame->ctx, &count};
    return Succeeded(frame->api->XLA_FFI_ThreadPool_NumThreads(&args)) ? count : 1;
  }

  // The caller takes tasks too, and waits only for those begun, so a busy pool cannot hold it up.
  template <typename Task>
  void InParallel(int64_t tasks, int64_t threads, Task task) const {
    struct Queue {
      Task* task;
      int64_t tasks, taken, done, users;  // a late thread may find all taken, so the last user frees it
    };
    XLA_FFI_Task* work = [](void* shared) {
      auto* queue = static_cast<Queue*>(shared);
      for (int64_t i; (i = __sync_fetch_and_add(&queue->taken, 1)) < queue->tasks;) {
        WithBestInstructions(*queue->task, i);
        __sync_fetch_and_add(&queue->done, 1);
      }
      if (!__sync_sub_and_fetch(&queue->users, 1)) free(queue);
    };
    const int64_t helpers = tasks ? Min(tasks, threads) - 1 : 0;
    auto* queue = static_cast<Queue*>(malloc(sizeof(Queue)));
    *queue = {&task, tasks, 0, 0, helpers + 2};  // the caller counts as a worker and as the waiter
    for (int64_t i = 0; i < helpers; ++i) {
      XLA_FFI_ThreadPool_Schedule_Args args = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr, frame->ctx, work, queue};
      if (!Succeeded(frame->api->XLA_FFI_ThreadPool_Schedule(&args))) work(queue);
    }
    work(queue);
    while (__atomic_load_n(&queue->done, __ATOMIC_ACQUIRE) < tasks) sched_yield();
    work(queue);
  }

  // Asking for threads fails where XLA has no pool. The caller then does all the work.
  bool Succeeded(XLA_FFI_Error* error) const {
    XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    if (error) frame->api->XLA_FFI_Error_Destroy(&args);
    return !error;
  }
};

#define KERNEL(name, function)                               \
  extern "C" XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { \
    if (!Call{frame}.AnswersQuestion()) function({frame});   \
    return nullptr;                                          \
  }
