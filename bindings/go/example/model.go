package main

import (
	"encoding/binary"
	"errors"
	"io"
	"math"
	"math/rand"

	"moekern"
)

const (
	experts, topK = 16, 4
	hidden, width = 256, 128
	rowBytes      = 2 * hidden // one token, in bf16
)

// A model is one layer with seeded weights, and the memory to run one batch at a time.
type model struct {
	ctx       *moekern.Context
	layer     *moekern.Layer
	workspace *moekern.Workspace
	rows      moekern.Memory
	owned     []io.Closer
}

// normal gives bf16 values, as bytes.
func normal(random *rand.Rand, count int, deviation float64) (values []byte) {
	for range count {
		bits := math.Float32bits(float32(random.NormFloat64() * deviation))
		values = binary.LittleEndian.AppendUint16(values, uint16(bits>>16))
	}
	return values
}

func (m *model) allocate(bytes int) (moekern.Memory, error) {
	buffer, err := m.ctx.NewBuffer(max(bytes, 1))
	m.owned = append(m.owned, buffer)
	return buffer.Memory(), err
}

func (m *model) matrix(random *rand.Rand, count, outputs, inputs int) (*moekern.Matrix, error) {
	values := normal(random, count*outputs*inputs, 1/math.Sqrt(float64(inputs)))
	memory, err := m.allocate(len(values))
	if err != nil {
		return nil, err
	}
	matrix := &moekern.Matrix{Values: memory.Tensor(moekern.DTypeBF16, count, outputs, inputs)}
	return matrix, m.ctx.Copy(memory, moekern.Host(values), moekern.Stream{})
}

// open leaves m to be closed, even if it fails.
func (m *model) open(backend moekern.Backend, maxTokens int) (err error) {
	if m.ctx, err = moekern.NewContext(moekern.ContextOptions{Backend: backend}); err != nil {
		return err
	}
	random := rand.New(rand.NewSource(1))
	gate, gateErr := m.matrix(random, experts, width, hidden)
	up, upErr := m.matrix(random, experts, width, hidden)
	down, downErr := m.matrix(random, experts, hidden, width)
	router, routerErr := m.matrix(random, 1, experts, hidden)
	if err = errors.Join(gateErr, upErr, downErr, routerErr); err != nil {
		return err
	}
	m.layer, err = m.ctx.NewLayer(moekern.LayerOptions{
		Banks:   []moekern.Bank{{Gate: gate, Up: up, Down: down}},
		Router:  router,
		Routing: &moekern.Routing{TopK: topK},
	})
	if err != nil {
		return err
	}
	bytes, err := m.layer.ScratchSize(moekern.BatchLimits{Tokens: maxTokens})
	if err != nil {
		return err
	}
	scratch, err := m.allocate(bytes)
	if err != nil {
		return err
	}
	if m.workspace, err = m.ctx.NewWorkspace(scratch); err != nil {
		return err
	}
	m.rows, err = m.allocate(maxTokens * rowBytes)
	return err
}

// run replaces each token with the layer's output for it.
func (m *model) run(tokens []byte, stream moekern.Stream) error {
	if err := m.ctx.Copy(m.rows, moekern.Host(tokens), stream); err != nil {
		return err
	}
	rows := m.rows.Tensor(moekern.DTypeBF16, len(tokens)/rowBytes, hidden)
	if err := m.layer.Run(m.workspace, moekern.LayerArgs{Input: rows, Output: rows}, stream); err != nil {
		return err
	}
	return m.ctx.Copy(moekern.Host(tokens), m.rows.Slice(0, len(tokens)), stream)
}

func (m *model) Close() (err error) {
	for _, handle := range append(m.owned, m.workspace, m.layer, m.ctx) {
		err = errors.Join(err, handle.Close())
	}
	return err
}
