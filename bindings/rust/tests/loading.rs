//! A process of its own, since it loads one library for good.
#![cfg(not(feature = "link"))]

use moekern::{Status, load, version};

#[test]
fn a_failed_load_can_be_tried_again_and_a_good_one_stays() {
    // SAFETY: these are no file, a library that is loaded already, and ours.
    let [missing, foreign, ours, again] = [
        "/no/such/libmoekern.so",
        "libc.so.6",
        "libmoekern.so.0",
        "libmoekern.so.0",
    ]
    .map(|path| unsafe { load(path) });
    for (result, words) in [(missing, "/no/such"), (foreign, "moekern_version")] {
        let error = result.unwrap_err();
        assert_eq!(error.status, Status::Unavailable);
        assert!(error.message.contains(words), "{error}");
    }
    assert_eq!(ours, Ok(()));
    assert_eq!(again.unwrap_err().status, Status::InvalidArgument);
    assert!(version().is_ok());
}
