package testcluster

import (
	"fmt"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
)

// Program lets a main function use what is written for tests. Kubernetes' test
// framework takes a [testing.TB], of which it calls only the methods below.
type Program struct {
	testing.TB
	failed atomic.Bool

	mu       sync.Mutex
	cleanups []func()
	exiting  sync.Mutex
}

// Main runs a program, cleans up after it, also when interrupted, and exits.
func Main(run func(*Program)) {
	p := &Program{}
	interrupts := make(chan os.Signal, 1)
	signal.Notify(interrupts, os.Interrupt, syscall.SIGTERM)
	go func() {
		<-interrupts
		signal.Stop(interrupts)
		p.exit(130)
	}()
	run(p)
	p.exit(0)
}

func (p *Program) exit(status int) {
	// A second caller waits here for the first to end the process.
	p.exiting.Lock()
	p.unwind(0)
	os.Exit(max(status, one(p.Failed())))
}

func (p *Program) unwind(to int) {
	for {
		p.mu.Lock()
		last := len(p.cleanups) - 1
		if last < to {
			p.mu.Unlock()
			return
		}
		cleanup := p.cleanups[last]
		p.cleanups = p.cleanups[:last]
		p.mu.Unlock()
		cleanup()
	}
}

// Scope runs a function, and then the cleanups that it registered.
func (p *Program) Scope(run func()) {
	p.mu.Lock()
	depth := len(p.cleanups)
	p.mu.Unlock()
	run()
	p.unwind(depth)
}

// Cleanup is part of [testing.TB].
func (p *Program) Cleanup(cleanup func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cleanups = append(p.cleanups, cleanup)
}

// TempDir is part of [testing.TB].
func (p *Program) TempDir() string {
	dir, err := os.MkdirTemp("", "ds-readiness-")
	if err != nil {
		p.Fatal(err)
	}
	p.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// Name is part of [testing.TB].
func (*Program) Name() string { return "ds-readiness" }

// Helper is part of [testing.TB].
func (*Program) Helper() {}

// Failed is part of [testing.TB].
func (p *Program) Failed() bool { return p.failed.Load() }

// Log is part of [testing.TB].
func (*Program) Log(args ...any) { fmt.Fprintln(os.Stderr, args...) }

// Logf is part of [testing.TB].
func (p *Program) Logf(format string, args ...any) { p.Log(fmt.Sprintf(format, args...)) }

// Error is part of [testing.TB].
func (p *Program) Error(args ...any) { p.Errorf("%s", fmt.Sprint(args...)) }

// Errorf is part of [testing.TB].
func (p *Program) Errorf(format string, args ...any) {
	p.failed.Store(true)
	p.Logf("FAILED: "+format, args...)
}

// Fatal is part of [testing.TB].
func (p *Program) Fatal(args ...any) { p.Fatalf("%s", fmt.Sprint(args...)) }

// Fatalf is part of [testing.TB].
func (p *Program) Fatalf(format string, args ...any) {
	p.Errorf(format, args...)
	p.exit(1)
}
