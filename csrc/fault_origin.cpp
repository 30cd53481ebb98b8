#include "fault_origin.h"

#include <signal.h>
#include <unistd.h>

#include <initializer_list>

namespace outlast {
namespace {

volatile uint64_t* outside_flag;

void on_fault(int number, siginfo_t* info, void*) {
#if defined(__linux__)
  const bool sent = info->si_code <= 0;
#else
  const bool sent = info->si_code == SI_USER || info->si_code == SI_QUEUE;
#endif
  if (sent && info->si_pid != getpid()) *outside_flag = 1;
  raise(number);  // SA_RESETHAND has restored the default action
}

}  // namespace

void flag_faults_from_outside(uint64_t* flag) {
  outside_flag = flag;
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_RESETHAND;
  for (int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGSYS}) sigaction(number, &action, nullptr);
}

}  // namespace outlast
