package main

import (
	"bytes"
	"errors"
	"math/rand"
	"os"
	"strings"
	"testing"
	"time"

	"moekern"
)

func openModel(t *testing.T, backend moekern.Backend) *model {
	m := new(model)
	t.Cleanup(func() { m.Close() })
	maySkip := backend == moekern.BackendCUDA && os.Getenv("MOEKERN_TEST_REQUIRE_GPU") != "1"
	if err := m.open(backend, batchRequests*requestTokens); maySkip && errors.Is(err, moekern.StatusUnavailable) {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	return m
}

func batchedRepliesEqualLoneOnes(t *testing.T, backend moekern.Backend) {
	if batches, err := demonstrate(openModel(t, backend)); err != nil || batches != requests/batchRequests {
		t.Fatalf("%d batches, error %v", batches, err)
	}
}

func TestBatchesOnCPU(t *testing.T)  { batchedRepliesEqualLoneOnes(t, moekern.BackendCPU) }
func TestBatchesOnCUDA(t *testing.T) { batchedRepliesEqualLoneOnes(t, moekern.BackendCUDA) }

func TestBadBodiesAreRefusedAndTheServiceGoesOn(t *testing.T) {
	s := service{model: openModel(t, moekern.BackendCPU), wait: time.Millisecond}
	tokens := normal(rand.New(rand.NewSource(3)), hidden, 1)
	alone := bytes.Clone(tokens)
	if err := s.model.run(alone, moekern.Stream{}); err != nil {
		t.Fatal(err)
	}
	err := s.serve(func(url string) error {
		for _, size := range []int{0, rowBytes - 1, (requestTokens + 1) * rowBytes} {
			if err := expect(url, make([]byte, size), nil); err == nil || !strings.HasPrefix(err.Error(), "400") {
				t.Errorf("a body of %d bytes gave %v", size, err)
			}
		}
		if expect(url, tokens, tokens) == nil {
			t.Error("a wrong reply passes the demonstration's check")
		}
		return expect(url, tokens, alone)
	})
	if err != nil {
		t.Fatal(err)
	}
}
