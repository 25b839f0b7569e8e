package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"moekern"
)

const (
	requestTokens = 8  // the most in one request
	batchRequests = 16 // the most in one batch
)

type request struct {
	tokens []byte // replaced with the reply
	done   chan error
}

// A service takes rows of bf16 by POST, and replies with the layer's output for them.
type service struct {
	model   *model
	wait    time.Duration // for a batch to fill
	queue   chan request
	batches int
}

func (s *service) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	tokens, err := io.ReadAll(http.MaxBytesReader(w, r.Body, requestTokens*rowBytes))
	if err != nil || len(tokens) == 0 || len(tokens)%rowBytes != 0 {
		rule := fmt.Sprintf("the body must be 1 to %d rows of %d bytes", requestTokens, rowBytes)
		http.Error(w, rule, http.StatusBadRequest)
		return
	}
	done := make(chan error, 1)
	select {
	case s.queue <- request{tokens, done}:
	case <-r.Context().Done():
		return
	}
	if err := <-done; err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Write(tokens)
}

func (s *service) fill(batch ...request) []request {
	deadline := time.After(s.wait)
	for len(batch) < batchRequests {
		select {
		case next := <-s.queue:
			batch = append(batch, next)
		case <-deadline:
			return batch
		}
	}
	return batch
}

func (s *service) answer(batch []request, stream moekern.Stream) {
	var tokens []byte
	for _, r := range batch {
		tokens = append(tokens, r.tokens...)
	}
	err := s.model.run(tokens, stream)
	s.batches++
	for _, r := range batch {
		tokens = tokens[copy(r.tokens, tokens):]
		r.done <- err
	}
}

// serve listens on a free port of the loopback address for as long as `use` runs.
func (s *service) serve(use func(url string) error) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	s.queue = make(chan request)
	routes := http.NewServeMux()
	routes.Handle("POST /layer", s)
	server := http.Server{Handler: routes, ReadTimeout: time.Minute}
	defer server.Close()
	go server.Serve(listener)

	finished := make(chan error, 1)
	go func() {
		err := use("http://" + listener.Addr().String() + "/layer")
		finished <- errors.Join(err, server.Shutdown(context.Background()))
	}()
	// Handlers run on any thread. Only this goroutine touches the model, on one thread's stream.
	return s.model.ctx.WithThreadStream(func(stream moekern.Stream) error {
		for {
			select {
			case first := <-s.queue:
				s.answer(s.fill(first), stream)
			case err := <-finished:
				return err
			}
		}
	})
}
