package untaint

import (
	"sync"
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/caches"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// slots keeps the number of nodes that are gated again within gate.regate.maxNodes.
// The nodes' own marks are the count, so it holds across a restart.
type slots struct {
	caches *caches.Cluster

	mu sync.Mutex
	// taken has the nodes whose patch may have landed, and the version that guards it. Once the
	// cache shows any later version, the patch has landed or never will, and the marks say which.
	taken map[string]string
	full  bool
	// refusedAt is when the apiserver last refused a taint. It most likely refuses them all, so we ask for one node at a time.
	refusedAt time.Time
}

type answer int

const (
	granted answer = iota
	// firstTooMany is the first node too many since a slot was last granted.
	firstTooMany
	tooMany
	justRefused
)

const askAgain = 2 * time.Second

func (s *slots) take(gate config.Gate, node *view.Node, limit int) answer {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.refusedAt) < askAgain {
		return justRefused
	}
	used := 0
	for name, version := range s.taken {
		switch cached := s.caches.Nodes.Get("", name); {
		case cached == nil || !predatesPatch(cached, version):
			delete(s.taken, name)
		case name != node.Name:
			used++
		}
	}
	for _, regated := range s.caches.Regated() {
		if regated.Name != node.Name && gate.Closes(&regated.Node) {
			used++
		}
	}
	wasFull := s.full
	switch s.full = used >= limit; {
	case !s.full:
		s.taken[node.Name] = node.ResourceVersion
		return granted
	case wasFull:
		return tooMany
	default:
		return firstTooMany
	}
}

// refuse gives back the slot of a node whose patch the apiserver has refused.
func (s *slots) refuse(node *view.Node) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.taken, node.Name)
	s.refusedAt = time.Now()
}
