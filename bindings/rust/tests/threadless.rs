//! A process of its own, since it limits its address space for good.

use moekern::{Backend, Context, ContextOptions, Result, describe_library};
use std::ffi::c_int;

unsafe extern "C" {
    fn setrlimit(resource: c_int, limits: &[usize; 2]) -> c_int;
}
const RLIMIT_AS: c_int = 9;

/// Leaves a megabyte, which is less than a thread's stack.
fn use_up_address_space() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let mut words = status.split_whitespace().skip_while(|&w| w != "VmSize:");
    let kilobytes: usize = words.nth(1).unwrap().parse().unwrap();
    // SAFETY: an rlimit is two words.
    let status = unsafe { setrlimit(RLIMIT_AS, &[(kilobytes + 1024) << 10; 2]) };
    assert_eq!(status, 0);
}

#[test]
fn a_cpu_context_needs_no_thread() -> Result<()> {
    let backend = match describe_library()?.gpus {
        0 => Backend::Auto,
        _ => Backend::Cpu,
    };
    use_up_address_space();
    // The C library keeps the stacks of ended threads, so these take what it has.
    let idle = || std::thread::sleep(std::time::Duration::MAX);
    assert!((0..16).any(|_| std::thread::Builder::new().spawn(idle).is_err()));
    let context = Context::new(ContextOptions {
        backend,
        ..Default::default()
    })?;
    assert_eq!(context.info().workers, 1);
    Ok(())
}
