use super::*;

#[test]
fn a_view_cannot_leave_its_memory() -> Result<()> {
    let mut values = [0f32; 12];
    assert_refused(Tensor::new(&values, F32, &[13]), "12 elements");
    assert_refused(TensorMut::new(&mut values, I64, &[7]), "6 elements");
    assert_refused(Tensor::new(&values, U8, &[1 << 32, 1 << 32]), "must fit");
    assert_refused(Tensor::new(&values, F32, &[1; 5]), "at most 4");
    let all = Tensor::new(&values, F32, &[12])?;
    all.view(2, &[2, 4], &[6, 1])?;
    all.view(12, &[0, 4], &[])?;
    assert_refused(all.view(3, &[2, 4], &[6, 1]), "must fit");
    assert_refused(all.view(0, &[4, 4], &[0, 0]), "must fit");
    assert_refused(all.view(0, &[3, 4], &[1 << 63, 1]), "must fit");
    assert_refused(all.view(usize::MAX, &[2], &[]), "must fit");
    assert_refused(all.view(0, &[2, 4], &[6]), "a stride for each");
    assert_refused(all.view(8, &[4], &[])?.view(0, &[5], &[]), "4 elements");
    assert_refused(Tensor::default().view(0, &[1], &[]), "absent");
    Ok(())
}

#[test]
fn a_buffer_starts_as_zeros_and_keeps_its_bounds() -> Result<()> {
    let context = cpu();
    drop(Buffer::from_slice(&context, &[-1i32; 3])?);
    let (mut buffer, mut seen) = (Buffer::zeroed(&context, 12)?, [9i32; 3]);
    buffer.write(&[5i32])?;
    assert_refused(buffer.write(&[1i32; 4]), "must fit");
    assert_refused(buffer.read(&mut [0i32; 4]), "must fit");
    buffer.read(&mut seen)?;
    assert_eq!(seen, [5, 0, 0]);
    assert_eq!(Buffer::zeroed(&context, 0)?.bytes(), 0);
    assert_eq!(
        Buffer::zeroed(&context, usize::MAX).unwrap_err().status,
        Status::OutOfMemory
    );
    Ok(())
}

#[test]
fn a_copy_needs_dense_tensors_of_one_size() -> Result<()> {
    let (context, source, mut seen) = (cpu(), [1u8; 8], [0u8; 4]);
    let source = Tensor::new(&source, U8, &[8])?;
    let mut copy = |source| {
        context.copy(
            TensorMut::new(&mut seen, U8, &[4])?,
            source,
            Stream::BLOCKING,
        )
    };
    assert_refused(copy(source), "source has 8 bytes");
    assert_refused(
        copy(source.view(0, &[2, 1], &[3, 1])?),
        "source has strides",
    );
    Ok(())
}

#[test]
fn dropping_destroys_the_handle() -> Result<()> {
    let (context, wait) = (cpu(), sys::functions()?.moekern_context_synchronize);
    let handle = context.as_raw();
    // SAFETY: the library refuses a destroyed handle.
    let status = || unsafe { wait(handle, std::ptr::null_mut(), std::ptr::null_mut()) };
    let buffer = Buffer::zeroed(&context, 1)?;
    drop(context);
    assert_eq!(status(), sys::MOEKERN_STATUS_OK);
    drop(buffer);
    assert_eq!(status(), sys::MOEKERN_STATUS_INVALID_HANDLE);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn host_and_gpu_memory_are_kept_apart() -> Result<()> {
    let gpu = Context::new(ContextOptions {
        backend: Backend::Cuda,
        ..default()
    })?;
    let (buffer, mut host) = (Buffer::zeroed(&gpu, 16)?, [0f32; 4]);
    let source = Tensor::new(&buffer, F32, &[2, 2])?;
    let mut destination = TensorMut::new(&mut host, F32, &[2, 2])?;
    let mut repack = |context: Context| {
        let args = RepackArgs {
            source,
            destination: destination.reborrow(),
            ..default()
        };
        context.repack(args, Stream::BLOCKING)
    };
    assert_refused(repack(cpu()), "source is in the memory of GPU 0");
    assert_refused(repack(gpu), "destination is in host memory");
    assert_refused(cpu().copy(destination, source, Stream::BLOCKING), "GPU 0");
    assert_refused(
        rebalance(RebalanceArgs {
            load: source,
            ..default()
        }),
        "GPU 0",
    );
    Ok(())
}
