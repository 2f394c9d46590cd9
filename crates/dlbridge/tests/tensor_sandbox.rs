//! A sandbox forbids `membarrier` after the first thread has begun to read without fences.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]
#![allow(unsafe_code)]

use std::thread;

use dlbridge::Tensor;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter, sock_fprog};

/// Runs `work` on a new thread, on which the system calls in `forbidden` fail.
fn sandboxed<R: Send>(forbidden: &[c_long], work: impl FnOnce() -> R + Send) -> R {
    let rule = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut rules = vec![rule(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in forbidden {
        rules.push(rule(BPF_JMP | BPF_JEQ, 1, call as u32));
        rules.push(rule(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    }
    rules.push(rule(BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let confined = || {
        let program = sock_fprog { len: rules.len() as u16, filter: rules.as_mut_ptr() };
        // SAFETY: the program is valid, and binds only this thread.
        unsafe {
            assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1u64, 0u64, 0u64, 0u64), 0);
            let mode = u64::from(libc::SECCOMP_MODE_FILTER);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program), 0);
        }
        work()
    };
    thread::scope(|scope| scope.spawn(confined).join().unwrap())
}

#[test]
fn a_writer_finds_another_fence_or_is_refused() {
    // SAFETY: the call takes three numbers.
    let commands = unsafe { libc::syscall(libc::SYS_membarrier, libc::MEMBARRIER_CMD_QUERY, 0, 0) };
    let skips_fences = commands.max(0) & c_long::from(libc::MEMBARRIER_CMD_GLOBAL) != 0;
    let [read, other] = [(); 2].map(|()| Tensor::zeros::<u8>([4]).unwrap());
    let _view = read.view::<u8, 1>().unwrap();
    let writable = || [&read, &other].map(|tensor| tensor.view_mut::<u8, 1>().is_ok());

    let both = [libc::SYS_membarrier, libc::SYS_sched_setaffinity];
    assert_eq!(sandboxed(&both, writable), [false, !skips_fences]);
    assert!(sandboxed(&both, || other.view::<u8, 1>().is_ok()));

    let cpus = || thread::available_parallelism().unwrap();
    let outcome = sandboxed(&[libc::SYS_membarrier], || (writable(), cpus()));
    assert_eq!(outcome, ([false, true], cpus()));
    assert_eq!(sandboxed(&both, writable), [false, true]);
}
