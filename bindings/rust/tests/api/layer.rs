use super::*;

fn workspace(context: &Context, layer: &Layer) -> Result<Workspace> {
    Workspace::new(
        context,
        layer.scratch_size(BatchLimits {
            tokens: T,
            top_k: K,
            exchange: None,
        })?,
    )
}

#[test]
fn two_banks_follow_the_definition_after_their_context_is_dropped() -> Result<()> {
    let (context, model, mut y) = (cpu(), Model::new(), [0.0; T * H]);
    let banks = vec![model.bank(0..1)?, model.bank(1..E)?];
    let layer = Layer::new(&context, LayerOptions { banks, ..default() })?;
    let mut workspace = workspace(&context, &layer)?;
    drop(context);
    layer.run(&mut workspace, model.args(&mut y)?, Stream::BLOCKING)?;
    model.assert_gives(&y);
    Ok(())
}

#[test]
fn its_plan_names_its_kernels() -> Result<()> {
    let (context, model, mut y) = (cpu(), Model::new(), [0.0; T * H]);
    let plan = model.layer(&context)?.plan(model.args(&mut y)?)?;
    assert!(plan.ends_with("gemm(plain: down), combine"), "{plan}");
    Ok(())
}

#[test]
fn it_is_checked_without_weights() -> Result<()> {
    let check = |width| {
        let bank = Bank {
            up: Tensor::shape_only(Bf16, &[256, width, 7168])?.into(),
            down: Tensor::shape_only(Bf16, &[256, 7168, width])?.into(),
            ..default()
        };
        let banks = vec![bank];
        Layer::check(&cpu(), &LayerOptions { banks, ..default() })
    };
    assert_refused(check(2040), "up.values.shape[1] is 2040");
    check(2048)
}

#[test]
fn it_returns_the_routes_that_it_chose() -> Result<()> {
    let (context, model, mut y) = (cpu(), Model::new(), [0.0; T * H]);
    let options = LayerOptions {
        banks: vec![model.bank(0..E)?],
        routing: Some(Routing {
            top_k: K,
            ..default()
        }),
        ..default()
    };
    let layer = Layer::new(&context, options)?;
    let logits = [0.0, 2.0, 0.0, 2.0f32].repeat(T);
    let (mut ids, mut weights) = ([-1i64; T * K], [0.0f32; T * K]);
    let args = LayerArgs {
        logits: Tensor::new(&logits, F32, &[T, E])?,
        ids: default(),
        weights: default(),
        chosen_ids: TensorMut::new(&mut ids, I64, &[T, K])?,
        chosen_weights: TensorMut::new(&mut weights, F32, &[T, K])?,
        ..model.args(&mut y)?
    };
    layer.run(&mut workspace(&context, &layer)?, args, Stream::BLOCKING)?;
    assert_eq!((ids, weights), ([1, 3, 1, 3, 1, 3], [0.5; T * K]));
    Ok(())
}

fn bf16(value: f32) -> u16 {
    (value.to_bits() >> 16) as u16
}

/// What expert 0 makes of a token of ones, in bf16.
fn run_on_ones(context: &Context, layer: &Layer) -> Result<[u16; H]> {
    let mut x = [bf16(1.0); H];
    let args = LayerArgs {
        output: TensorMut::new(&mut x, Bf16, &[1, H])?,
        ids: Tensor::new(&[0i32], I32, &[1, 1])?,
        weights: Tensor::new(&[1.0f32], F32, &[1, 1])?,
        ..default()
    };
    layer.run_in_place(&mut workspace(context, layer)?, args, Stream::BLOCKING)?;
    Ok(x)
}

#[test]
fn its_weights_are_packed_again_between_runs() -> Result<()> {
    let (context, ones) = (cpu(), vec![0x22u8; H * H / 2]);
    let outline = Matrix {
        values: Tensor::shape_only(U8, &[1, H, H / 2])?,
        scales: Tensor::shape_only(F8E8M0, &[1, H, 1])?,
        encoding: Encoding::Mxfp4,
        ..default()
    };
    let shape = [1, context.pack_size(&outline)?];
    let rows = Buffer::zeroed(&context, shape[1])?;
    // SAFETY: the buffer outlives the layer, and is written only between its runs.
    let packed = unsafe { Tensor::from_raw(rows.address(), U8, &shape) }?;
    let matrix = Matrix { packed, ..outline };
    let banks = vec![Bank {
        up: matrix,
        down: matrix,
        ..default()
    }];
    let layer = Layer::new(&context, LayerOptions { banks, ..default() })?;
    for (scale, expected) in [([127u8; H], 1024.0), ([128; H], 4096.0)] {
        let stored = Matrix {
            values: Tensor::new(&ones, U8, &[1, H, H / 2])?,
            scales: Tensor::new(&scale, F8E8M0, &[1, H, 1])?,
            ..outline
        };
        // SAFETY: as above.
        let packed = unsafe { TensorMut::from_raw(rows.address(), U8, &shape) }?;
        context.pack(&stored, packed, Stream::BLOCKING)?;
        assert_eq!(run_on_ones(&context, &layer)?, [bf16(expected); H]);
    }
    Ok(())
}

#[test]
fn its_four_bit_weights_may_be_packed_for_e4m3() -> Result<()> {
    let (context, ones, scales) = (cpu(), vec![0x22u8; H * H / 2], [127u8; H]);
    let stored = Matrix {
        values: Tensor::new(&ones, U8, &[1, H, H / 2])?,
        scales: Tensor::new(&scales, F8E8M0, &[1, H, 1])?,
        encoding: Encoding::Mxfp4,
        input_dtype: Some(F8E4M3),
        ..default()
    };
    let shape = [1, context.pack_size(&stored)?];
    let mut rows = vec![0u8; shape[1]];
    context.pack(
        &stored,
        TensorMut::new(&mut rows, U8, &shape)?,
        Stream::BLOCKING,
    )?;
    let packed = Tensor::new(&rows, U8, &shape)?;
    let matrix = Matrix { packed, ..stored };
    let banks = vec![Bank {
        up: matrix,
        down: matrix,
        quantization: Quantization::Tokens, // refused with weights for 16-bit activations
        ..default()
    }];
    let layer = Layer::new(&context, LayerOptions { banks, ..default() })?;
    assert_eq!(run_on_ones(&context, &layer)?, [bf16(1024.0); H]);
    Ok(())
}

#[test]
fn it_may_own_its_weights_and_its_load() -> Result<()> {
    let (context, model, mut y) = (cpu(), std::sync::Arc::new(Model::new()), [0.0; T * H]);
    let owning = |top_k| {
        Layer::owning(&context, (model.clone(), [0i32; E]), |(model, load)| {
            let load = TensorMut::new(load, I32, &[E])?;
            Ok(LayerOptions {
                banks: vec![model.bank(0..E)?],
                routing: Some(Routing {
                    top_k,
                    load,
                    ..default()
                }),
                ..default()
            })
        })
    };
    let users = || std::sync::Arc::strong_count(&model);
    assert_refused(owning(E + 1), "top_k");
    assert_eq!(users(), 1);

    let layer = owning(K)?;
    let mut layer = std::thread::spawn(move || layer).join().unwrap();
    let workspace = &mut workspace(&context, &layer)?;
    layer.run(workspace, model.args(&mut y)?, Stream::BLOCKING)?;
    model.assert_gives(&y);
    let (logits, mut load) = ([0f32, 1.0, 0.0, 1.0].repeat(T), [0i32; E]);
    let seen = TensorMut::new(&mut load, I32, &[E])?;
    context.copy(layer.load(), seen.as_tensor(), Stream::BLOCKING)?;
    let args = LayerArgs {
        logits: Tensor::new(&logits, F32, &[T, E])?,
        ids: default(),
        weights: default(),
        ..model.args(&mut y)?
    };
    layer.run(workspace, args, Stream::BLOCKING)?;
    context.copy(seen, layer.load().as_tensor(), Stream::BLOCKING)?;
    assert_eq!((load, users()), ([0, T as i32, 0, T as i32], 2));
    drop(layer);
    assert_eq!(users(), 1);
    Ok(())
}

#[test]
fn it_runs_in_place() -> Result<()> {
    let (context, model) = (cpu(), Model::new());
    let (layer, mut y) = (model.layer(&context)?, model.x.clone());
    let workspace = &mut workspace(&context, &layer)?;
    let with_input = layer.run_in_place(workspace, model.args(&mut y)?, Stream::BLOCKING);
    assert_refused(with_input, "args.input is given");
    let args = LayerArgs {
        input: default(),
        ..model.args(&mut y)?
    };
    layer.run_in_place(workspace, args, Stream::BLOCKING)?;
    model.assert_gives(&y);
    Ok(())
}

#[test]
fn a_refusal_has_the_message_and_leaves_all_usable() -> Result<()> {
    let (context, model, mut y) = (cpu(), Model::new(), [7.0; T * H]);
    let layer = model.layer(&context)?;
    let mut run = |workspace: Result<Workspace>, input| {
        let args = LayerArgs {
            input,
            ..model.args(&mut y)?
        };
        layer.run(&mut workspace?, args, Stream::BLOCKING)
    };
    let (x, nothing) = (
        Tensor::new(&model.x, F32, &[T, H])?,
        Tensor::shape_only(F32, &[T, H])?,
    );
    assert_refused(run(Workspace::new(&context, 0), x), "scratch_bytes is 0");
    assert_refused(run(workspace(&cpu(), &layer), x), "of another context");
    assert_refused(run(workspace(&context, &layer), nothing), "args.input.data");
    assert_refused(
        run(workspace(&context, &layer), nothing.view(H, &[1, H], &[])?),
        "args.input.data",
    );
    assert_eq!(y, [7.0; T * H]);
    layer.run(
        &mut workspace(&context, &layer)?,
        model.args(&mut y)?,
        Stream::BLOCKING,
    )?;
    model.assert_gives(&y);
    Ok(())
}

#[test]
fn a_workspace_takes_other_memory_or_keeps_its_own() -> Result<()> {
    let (context, model) = (cpu(), Model::new());
    let layer = model.layer(&context)?;
    let bytes = layer.scratch_size(BatchLimits {
        tokens: T,
        top_k: K,
        exchange: None,
    })?;
    let run = |workspace: &mut Workspace| -> Result<()> {
        let mut y = [0.0; T * H];
        layer.run(workspace, model.args(&mut y)?, Stream::BLOCKING)?;
        model.assert_gives(&y);
        Ok(())
    };
    let mut workspace = Workspace::new(&context, 0)?;
    workspace.resize(bytes)?;
    assert_eq!(
        workspace.resize(usize::MAX).unwrap_err().status,
        Status::OutOfMemory
    );
    let lent = Buffer::zeroed(&context, bytes + 1)?;
    let is_written = || {
        let mut seen = vec![0u8; bytes];
        lent.read(&mut seen).map(|()| seen != vec![0; bytes])
    };
    // SAFETY: the buffer outlives its use, and is read only between calls.
    assert_refused(
        unsafe { workspace.rebind(lent.address() + 1, bytes) },
        "aligned",
    );
    run(&mut workspace)?;
    assert!(!is_written()?);
    // SAFETY: as above.
    unsafe { workspace.rebind(lent.address(), bytes) }?;
    run(&mut workspace)?;
    assert!(is_written()?);
    workspace.resize(16)?;
    assert_refused(run(&mut workspace), "scratch_bytes is 16");
    Ok(())
}

#[test]
fn a_count_is_not_truncated_to_an_int() {
    let options = ContextOptions {
        threads: (1 << 32) + 1,
        ..default()
    };
    assert_refused(
        Context::new(options),
        "ContextOptions.threads is 4294967297",
    );
}

#[test]
fn a_pinned_context_keeps_its_worker_to_one_processor() -> Result<()> {
    let is_pinned = |thread: std::path::PathBuf| {
        let status = std::fs::read_to_string(thread.join("status")).unwrap_or_default();
        let mut lists = status
            .lines()
            .filter_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        lists.any(|list| !list.contains(['-', ',']))
    };
    let _context = Context::new(ContextOptions {
        backend: Backend::Cpu,
        threads: 2,
        pinning: Pinning::On,
        ..default()
    })?;
    let mut threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    assert!(threads.any(|thread| is_pinned(thread.path())));
    Ok(())
}

#[test]
fn threads_add_to_one_load_which_the_layer_lends_out() -> Result<()> {
    let (context, model, mut counters) = (cpu(), Model::new(), [0i32; E]);
    let routing = Routing {
        top_k: K,
        load: TensorMut::new(&mut counters, I32, &[E])?,
        ..default()
    };
    let options = LayerOptions {
        banks: vec![model.bank(0..E)?],
        routing: Some(routing),
        ..default()
    };
    let mut layer = Layer::new(&context, options)?;
    let logits = [0.0, 2.0, 0.0, 1.0f32].repeat(T);
    let run = || {
        let (mut y, logits) = ([0.0; T * H], Tensor::new(&logits, F32, &[T, E])?);
        let args = LayerArgs {
            logits,
            ids: default(),
            weights: default(),
            ..model.args(&mut y)?
        };
        layer.run(&mut workspace(&context, &layer)?, args, Stream::BLOCKING)
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| run().unwrap());
        }
    });
    let mut seen = [0i32; E];
    context.copy(
        TensorMut::new(&mut seen, I32, &[E])?,
        layer.load().as_tensor(),
        Stream::BLOCKING,
    )?;
    assert_eq!(seen, [0, 12, 0, 12]);
    Ok(())
}
