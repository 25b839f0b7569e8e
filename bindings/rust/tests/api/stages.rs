use super::*;

#[test]
fn align_gemm_and_combine_make_the_layer() -> Result<()> {
    let (context, model) = (cpu(), Model::new());
    let (bank, mut y) = (model.bank(0..E)?, [0.0; T * H]);
    let LayerArgs {
        input,
        output,
        ids,
        weights,
        ..
    } = model.args(&mut y)?;
    let block_size = 4;
    let mut align = AlignArgs {
        ids,
        experts: E,
        alignment: Alignment {
            block_size,
            ..default()
        },
        ..default()
    };
    let (length, blocks) = context.align_lengths(&align)?;
    let (mut sorted, mut experts, mut count) = (vec![0i32; length], vec![0i32; blocks], [0i32]);
    align.alignment.sorted_ids = TensorMut::new(&mut sorted, I32, &[length])?;
    align.alignment.block_experts = TensorMut::new(&mut experts, I32, &[blocks])?;
    align.alignment.padded_count = TensorMut::new(&mut count, I32, &[1])?;
    Workspace::new(&context, context.align_scratch_size(&align)?)?
        .align(align, Stream::BLOCKING)?;

    let alignment = Alignment {
        sorted_ids: Tensor::new(&sorted, I32, &[length])?,
        block_experts: Tensor::new(&experts, I32, &[blocks])?,
        padded_count: Tensor::new(&count, I32, &[1])?,
        block_size,
    };
    let gemm = |args: GemmArgs| {
        Workspace::new(&context, context.gemm_scratch_size(&args)?)?.gemm(args, Stream::BLOCKING)
    };
    let (mut inner, mut routes) = ([0f32; T * K * I], [0f32; T * K * H]);
    gemm(GemmArgs {
        matrix: bank.gate.unwrap(),
        up: Some(bank.up),
        alignment,
        input,
        output: TensorMut::new(&mut inner, F32, &[T * K, I])?,
        routes_per_row: K,
        ..default()
    })?;
    gemm(GemmArgs {
        matrix: bank.down,
        alignment,
        input: Tensor::new(&inner, F32, &[T * K, I])?,
        output: TensorMut::new(&mut routes, F32, &[T * K, H])?,
        ..default()
    })?;
    let input = Tensor::new(&routes, F32, &[T * K, H])?;
    context.combine(
        CombineArgs {
            input,
            weights,
            ids,
            experts: E,
            output,
            ..default()
        },
        Stream::BLOCKING,
    )?;
    model.assert_gives(&y);
    Ok(())
}

#[test]
fn a_route_is_weighed_before_or_after_its_bias() -> Result<()> {
    let (context, zero) = (cpu(), Tensor::new(&[0i32], I32, &[1])?);
    for (weight_order, expected) in [(default(), 8.0 + 4.0), (WeightOrder::AfterBias, 8.0 + 2.0)] {
        let mut y = [0f32; 16];
        let args = GemmArgs {
            matrix: Matrix {
                values: Tensor::new(&[1f32; 256], F32, &[16, 16])?,
                bias: Tensor::new(&[4f32; 16], F32, &[16])?,
                ..default()
            },
            alignment: Alignment {
                sorted_ids: zero,
                block_experts: zero,
                padded_count: Tensor::new(&[1i32], I32, &[1])?,
                block_size: 1,
            },
            input: Tensor::new(&[1f32; 16], F32, &[1, 16])?,
            output: TensorMut::new(&mut y, F32, &[1, 16])?,
            route_weights: Tensor::new(&[0.5f32], F32, &[1, 1])?,
            weight_order,
            ..default()
        };
        Workspace::new(&context, context.gemm_scratch_size(&args)?)?
            .gemm(args, Stream::BLOCKING)?;
        assert_eq!(y, [expected; 16]);
    }
    Ok(())
}

#[test]
fn route_fits_a_small_stack() -> Result<()> {
    let (context, mut ids, mut weights) = (cpu(), [0i32], [0f32]);
    let args = RouteArgs {
        routing: Routing {
            top_k: 1,
            ..default()
        },
        logits: Tensor::new(&[1.0, 3.0, 2.0f32], F32, &[1, 3])?,
        ids: TensorMut::new(&mut ids, I32, &[1, 1])?,
        weights: TensorMut::new(&mut weights, F32, &[1, 1])?,
        ..default()
    };
    // As much again for the crate's own frames, which are not optimised here.
    let small = std::thread::Builder::new().stack_size(2 * sys::MOEKERN_STACK_BYTES);
    std::thread::scope(|scope| {
        let route = small.spawn_scoped(scope, || context.route(args, Stream::BLOCKING));
        route.unwrap().join().unwrap()
    })?;
    assert_eq!(ids, [1]);
    Ok(())
}

#[test]
fn route_keeps_each_type_to_its_range() -> Result<()> {
    let (logits, mut ids, mut weights) = ([1.0, 0.0, 2.0, 3.0f32].repeat(2), [0u32; 2], [0f32; 2]);
    let args = RouteArgs {
        routing: Routing {
            top_k: 1,
            scale: 2.5,
            type_ranges: vec![0..2, 2..4],
            ..default()
        },
        logits: Tensor::new(&logits, F32, &[2, 4])?,
        ids: TensorMut::new(&mut ids, U32, &[2, 1])?,
        weights: TensorMut::new(&mut weights, F32, &[2, 1])?,
        token_routing: Some(TokenRouting {
            types: Tensor::new(&[1i32, 0], I32, &[2])?,
            ..default()
        }),
    };
    cpu().route(args, Stream::BLOCKING)?;
    assert_eq!((ids, weights), ([3, 0], [2.5; 2]));
    Ok(())
}

#[test]
fn quantize_scales_the_largest_to_448() -> Result<()> {
    let (mut values, mut scales) = ([0u8; 16], [0f32]);
    let args = QuantizeArgs {
        input: Tensor::new(&[-896f32; 16], F32, &[1, 16])?,
        output: TensorMut::new(&mut values, F8E4M3, &[1, 16])?,
        scales: TensorMut::new(&mut scales, F32, &[1, 1])?,
        ..default()
    };
    cpu().quantize(args, Stream::BLOCKING)?;
    assert_eq!(values, [0xFE; 16]);
    assert!((scales[0] - 2.0).abs() < 1e-6);
    Ok(())
}

#[test]
fn linear_takes_repacked_weights() -> Result<()> {
    let (context, mut matrix, mut y) = (cpu(), [0f32; 4], [0f32; 2]);
    let source = Tensor::new(&[1.0, -2.0, 3.0, -4.0f32], F32, &[2, 2])?;
    let destination = TensorMut::new(&mut matrix, F32, &[2, 2])?;
    context.repack(
        RepackArgs {
            source,
            destination,
            ..default()
        },
        Stream::BLOCKING,
    )?;
    let args = LinearArgs {
        matrix: Tensor::new(&matrix, F32, &[2, 2])?.into(),
        activation: Some(Activation {
            function: ActivationFunction::Relu2,
            ..default()
        }),
        input: Tensor::new(&[1.0, 2.0f32], F32, &[1, 2])?,
        output: TensorMut::new(&mut y, F32, &[1, 2])?,
        ..default()
    };
    context.linear(args, Stream::BLOCKING)?;
    assert_eq!(y, [49.0, 0.0]);
    Ok(())
}

#[test]
fn packed_weights_outlive_their_source() -> Result<()> {
    let (context, ones, doubled) = (cpu(), vec![0x22u8; H * H / 2], vec![128u8; H]);
    let stored = Matrix {
        values: Tensor::new(&ones, U8, &[1, H, H / 2])?,
        scales: Tensor::new(&doubled, F8E8M0, &[1, H, 1])?,
        encoding: Encoding::Mxfp4,
        ..default()
    };
    let bytes = context.pack_size(&stored)?;
    let mut packed = Buffer::zeroed(&context, bytes)?;
    context.pack(
        &stored,
        TensorMut::new(&mut packed, U8, &[1, bytes])?,
        Stream::BLOCKING,
    )?;
    drop((ones, doubled));

    let matrix = Matrix {
        values: Tensor::shape_only(U8, &[1, H, H / 2])?,
        scales: Tensor::shape_only(F8E8M0, &[1, H, 1])?,
        packed: Tensor::new(&packed, U8, &[1, bytes])?,
        encoding: Encoding::Mxfp4,
        ..default()
    };
    let bf16 = |value: f32| (value.to_bits() >> 16) as u16;
    let (x, mut y) = ([bf16(1.0); H], [0u16; H]);
    let zero = Tensor::new(&[0i32], I32, &[1])?;
    let padded_count = Tensor::new(&[1i32], I32, &[1])?;
    let args = GemmArgs {
        matrix,
        alignment: Alignment {
            sorted_ids: zero,
            block_experts: zero,
            padded_count,
            block_size: 1,
        },
        input: Tensor::new(&x, Bf16, &[1, H])?,
        output: TensorMut::new(&mut y, Bf16, &[1, H])?,
        ..default()
    };
    Workspace::new(&context, context.gemm_scratch_size(&args)?)?.gemm(args, Stream::BLOCKING)?;
    assert_eq!(y, [bf16(2.0 * H as f32); H]);
    Ok(())
}

#[test]
fn lossless_weights_are_measured() -> Result<()> {
    // The second expert has ones among its zeros.
    let values: Vec<u16> = (0..512).map(|i| i / 256 * (i % 2) * 0x3F80).collect();
    let matrix = Matrix {
        values: Tensor::new(&values, Bf16, &[2, 16, 16])?,
        encoding: Encoding::Lossless,
        ..default()
    };
    let (context, mut needed) = (cpu(), [0i64; 2]);
    let bytes = TensorMut::new(&mut needed, I64, &[2])?;
    context.pack_measure(&matrix, bytes, Stream::BLOCKING)?;
    let least = context.pack_size(&matrix)? as i64;
    assert_eq!(needed, [least, least + 512]);
    Ok(())
}

#[test]
fn rebalance_replicates_the_busy_expert() -> Result<()> {
    let (mut experts, mut slots, mut counts) = ([0i32; 4], [0i32; 6], [0i32; 3]);
    rebalance(RebalanceArgs {
        load: Tensor::new(&[1i64, 90, 2], I64, &[3])?,
        gpus: 2,
        slot_experts: TensorMut::new(&mut experts, I32, &[4])?,
        replica_slots: TensorMut::new(&mut slots, I32, &[3, 2])?,
        replica_counts: TensorMut::new(&mut counts, I32, &[3])?,
        ..default()
    })?;
    assert_eq!(counts, [1, 2, 1]);
    Ok(())
}
